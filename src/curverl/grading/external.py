"""Graders whose code is someone else's: Math-Verify, and a user's function. `handlers` is their far end."""

from concurrent.futures import Future
from functools import cached_property

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.grading.golds import alternatives
from curverl.grading.grader import Submission, Verdict, right_or_wrong, unit_reward
from curverl.grading.pool import Outcome, Pool, Workers


class MathVerifyGrader:
    name, fingerprint, reads = "math-verify", "math-verify", ()

    def __init__(self, workers: Workers) -> None:
        self._pool = Pool("curverl.grading.handlers:math_verify", (), workers)

    def submit(self, submission: Submission) -> Future[Verdict]:
        call = submission.completion, alternatives(submission.gold)
        return self._pool.submit(call, lambda outcome: right_or_wrong(submission.completion, *outcome))

    def close(self) -> None:
        self._pool.close()


class FunctionGrader:
    def __init__(self, spec: str, workers: Workers) -> None:
        self.name, self.fingerprint = spec, usercode.fingerprint(spec)
        self._pool = Pool("curverl.grading.handlers:UsersFunction", (spec,), workers)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Loads the function in a worker, and so reports one that cannot work."""
        return self._pool.warm()

    def submit(self, submission: Submission) -> Future[Verdict]:
        extras = {"problem": submission.problem, "row": submission.row or {}, "truncated": submission.truncated}
        call = submission.completion, submission.gold, {key: extras[key] for key in self.reads}
        return self._pool.submit(call, lambda outcome: self._verdict(outcome, submission.gold))

    def _verdict(self, outcome: Outcome, gold: object) -> Verdict:
        if outcome.status != "ok":
            return Verdict(None, outcome.status == "costly", outcome.value)
        if (reward := unit_reward(outcome.value)) is None:
            raise UserError(
                f"--grader {self.name} returned {outcome.value!r} for the gold {excerpt(gold)}, but a reward must lie "
                "in [0, 1], with 1 for a right answer; rescale it, then run the command again"
            )
        return Verdict(reward)

    def close(self) -> None:
        self._pool.close()
