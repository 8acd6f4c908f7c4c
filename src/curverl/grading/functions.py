"""A user's function as a grader or a shaping term. A file's runs in workers, and a Python object's in place."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

from curverl import usercode
from curverl.errors import UserError, describe, excerpt
from curverl.grading.binding import BATCH, Binding
from curverl.grading.grader import Deferred, Submission, Verdict, finished, unit_reward
from curverl.grading.pool import Outcome, Pool, Workers
from curverl.jsonl import Row

_LARGEST_BATCH = 256


class Caller:
    def __init__(self, spec: str, workers: Workers, is_shaping: bool = False) -> None:
        self._pool = Pool("curverl.grading.binding:Binding", (spec, is_shaping), workers)
        self._in_place = Binding(spec, is_shaping) if usercode.is_object(spec) else None
        self._open = _Batch(self._send)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Loads the function, and so reports one that cannot work."""
        return self._in_place.reads if self._in_place else self._pool.warm()

    def submit(self, submission: Submission) -> Future[Outcome]:
        """The outcome's value is a number, or None where a TRL function gave none."""
        if self._open.sent:
            self._open = _Batch(self._send)
        batch = self._open if BATCH in self.reads else _Batch(self._send)
        batch.calls.append(submission.fields(self.reads))
        place = len(batch.calls) - 1
        if BATCH not in self.reads or len(batch.calls) == _LARGEST_BATCH:
            batch.flush()
        return Deferred(batch.is_done, lambda: batch.outcome(place))

    def _send(self, calls: list[Row]) -> Future[Outcome]:
        if self._in_place is None:
            return self._pool.submit((calls,), lambda outcome: outcome)
        try:
            return finished(Outcome("ok", self._in_place(calls)))
        except Exception as error:
            said = str(error) if isinstance(error, UserError) else f"it raised {describe(error)}"
            return finished(Outcome("failed", said))

    def close(self) -> None:
        self._pool.close()


@dataclass
class _Batch:
    """Sent when it is full, or when a result of it is wanted."""

    send: Callable[[list[Row]], Future[Outcome]]
    calls: list[Row] = field(default_factory=list)
    sent: Future[Outcome] | None = None

    def flush(self) -> Future[Outcome]:
        self.sent = self.sent or self.send(self.calls)
        return self.sent

    def is_done(self) -> bool:
        return self.sent is not None and self.sent.done()

    @cached_property
    def _singly(self) -> list[Future[Outcome]]:
        return [self.send([call]) for call in self.calls]

    def outcome(self, place: int) -> Outcome:
        """A batch that fails is tried again one by one, so that one completion costs no other its reward."""
        status, values = self.flush().result()
        if status != "ok" and len(self.calls) > 1:
            (status, values), place = self._singly[place].result(), 0
        return Outcome(status, values[place] if status == "ok" else values)


class FunctionGrader:
    def __init__(self, spec: str, workers: Workers) -> None:
        self.name, self.fingerprint, self._caller = spec, usercode.fingerprint(spec), Caller(spec, workers)

    @property
    def reads(self) -> tuple[str, ...]:
        return self._caller.reads

    def submit(self, submission: Submission) -> Future[Verdict]:
        asked = self._caller.submit(submission)
        return Deferred(asked.done, lambda: self._verdict(asked.result(), submission.gold))

    def _verdict(self, outcome: Outcome, gold: object) -> Verdict:
        if outcome.status != "ok" or outcome.value is None:
            return Verdict(None, outcome.status == "costly", outcome.value or "it returned None")
        if (reward := unit_reward(outcome.value)) is None:
            raise UserError(
                f"--grader {self.name} returned {outcome.value!r} for the gold {excerpt(gold)}, but a reward must lie "
                "in [0, 1], with 1 for a right answer. Rescale it, or give what is not correctness as --shaping"
            )
        return Verdict(reward)

    def close(self) -> None:
        self._caller.close()
