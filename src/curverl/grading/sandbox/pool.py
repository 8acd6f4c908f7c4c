"""A pool whose workers each hold a sandbox."""

import logging
from concurrent.futures import Future

from curverl.errors import UserError
from curverl.grading.grader import Verdict
from curverl.grading.pool import Outcome, Pool, Workers
from curverl.grading.sandbox import bubblewrap

log = logging.getLogger(__name__)

USUAL_SECONDS = 10
# The sandbox keeps the program's time. The pool's own deadline only has to end a worker that hangs.
_SPARE_SECONDS = 150


class SandboxPool:
    """`factory(isolated, seconds)` makes a handler. It returns a Verdict, or starts its sandbox if given nothing."""

    def __init__(self, factory: str, workers: Workers, sandboxed: bool) -> None:
        self.seconds = workers.deadline or USUAL_SECONDS
        self._sandboxed = sandboxed
        padded = workers._replace(deadline=2 * self.seconds + _SPARE_SECONDS)
        self._pools = {isolated: Pool(factory, (isolated, self.seconds), padded) for isolated in (False, True)}
        self._chosen: Pool | None = None

    def _pool(self) -> Pool:
        if self._chosen is None:
            if (reason := bubblewrap.obstacle()) and self._sandboxed:
                raise bubblewrap.refusal(reason)
            if reason:
                log.warning("The model's code runs without a sandbox, as --no-sandbox allows: %s", reason)
            self._chosen = self._pools[not reason]
        return self._chosen

    def start(self) -> None:
        outcome = self._pool().submit((), lambda outcome: outcome).result()
        if outcome.status != "ok":
            raise UserError(f"the grader did not start: {outcome.value}")

    def submit(self, *call: object) -> Future[Verdict]:
        return self._pool().submit(call, verdict_of)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


def verdict_of(outcome: Outcome) -> Verdict:
    if outcome.status == "ok":
        return Verdict(*outcome.value)
    if outcome.status == "costly":
        return Verdict(0.0, timed_out=True)
    # A worker that dies twice under one program was killed by it, which must not spare it its verdict.
    return Verdict(0.0 if outcome.value == "its process died" else None, failure=outcome.value)
