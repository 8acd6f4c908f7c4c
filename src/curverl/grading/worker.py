"""The process at the far end of a `Pool`: it answers one call at a time."""

import faulthandler
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

import psutil

from curverl.errors import UserError, describe
from curverl.grading.math.answers import TooCostly

MEMORY_BYTES = 1 << 30

Handler = Callable[..., Any]


def limit_memory() -> None:
    """Allow this much more than is in use."""
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # macOS has no such limit, and a lower one may already hold.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _attempt(function: Handler, *arguments: Any) -> tuple[str, Any]:
    try:
        return "ok", function(*arguments)
    except (TooCostly, TimeoutError, MemoryError, RecursionError, OverflowError) as error:
        return "costly", describe(error)
    except (Exception, SystemExit) as error:
        return "failed", str(error) if isinstance(error, UserError) else f"it raised {describe(error)}"


def serve(connection: Connection) -> None:
    factory, arguments, deadline = connection.recv()
    status, handler = _attempt(resolve_name(factory), *arguments)
    connection.send((status, None if status == "ok" else handler))
    with open(os.devnull, "w") as nowhere:
        while status == "ok":
            call = connection.recv()
            # The pool kills an overdue worker. If the pool itself was killed, this does.
            faulthandler.dump_traceback_later(deadline + 2, exit=True, file=nowhere)
            outcome = _attempt(handler, *call)
            faulthandler.cancel_dump_traceback_later()
            connection.send(outcome)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
