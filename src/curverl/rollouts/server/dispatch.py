"""Many calls in flight from a thread of their own, so that the server stays busy while the trainer computes."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

from curverl.jsonl import Row
from curverl.rollouts.server.client import Client, Refusal
from curverl.rollouts.server.completions import Call
from curverl.rollouts.server.sync import VERSION, Served

_IN_FLIGHT = 512  # Each holds a socket, and a process may often have only 1,024 files open.
_HEARTBEAT_SECONDS = 15


def answers(
    client: Client, served: Served, calls: Sequence[Call], body: Callable[[Call], Row]
) -> Generator[tuple[Call, Row], None, None]:
    """Each call's answer as it comes, once the server is known to have kept the weights until then.

    Closing the generator drops the connections, at which the server stops sampling.
    """
    results: SimpleQueue[tuple[Call, Row] | Exception] = SimpleQueue()
    unsent, unanswered = iter(calls), len(calls)

    async def check_version() -> None:
        served.check_version(client, await client.call_in(session, VERSION))

    async def complete(request: Row) -> Row:
        try:
            answer: Row = await client.call_in(session, "/v1/completions", request)
        except Refusal:
            await check_version()  # A restart explains an unknown adapter.
            raise
        await check_version()
        return answer

    async def send() -> None:
        nonlocal unanswered
        for call in unsent:
            answer = await complete(body(call))
            unanswered -= 1
            if not unanswered:  # The step cannot be taken without this last answer.
                served.check_probe(client, await complete(served.probe.body(served.model)))
            results.put((call, answer))

    async def watch() -> None:
        """A machine that hangs or loses power closes no connection."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await check_version()

    async def run() -> None:
        try:
            async with session, asyncio.TaskGroup() as tasks:
                tasks.create_task(watch())
                for _ in calls[:_IN_FLIGHT]:
                    tasks.create_task(send())
        except ExceptionGroup as errors:
            results.put(errors.exceptions[0])

    def work() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    session, loop = client.session(), asyncio.new_event_loop()
    task, thread = loop.create_task(run()), Thread(target=work, name="rollout-server", daemon=True)
    thread.start()
    try:
        for _ in calls:
            if isinstance(result := results.get(), Exception):
                raise result
            yield result
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
