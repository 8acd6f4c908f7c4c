"""Ctrl-C and SIGTERM, kept out of the moments when the state is half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from curverl.distributed import World
from curverl.errors import Stopped


class Signals:
    """Alone, a process drops the step that it is in. Several must stop together, and so finish the step."""

    def __init__(self, world: World) -> None:
        self._world, self._received, self._holding = world, 0, False

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        yield
        self._holding = False
        if number := max(self._world.gather(self._received)):
            self._stop(number)

    def _receive(self, number: int, _: object) -> None:
        self._received = number
        if not self._holding and self._world.size == 1:
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._holding = True  # A second signal must not break off the save.
        raise Stopped(f"stopped by {signal.Signals(number).name}; the same command goes on from here", 128 + number)
