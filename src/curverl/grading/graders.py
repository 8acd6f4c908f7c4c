"""The one grader behind training, evaluation, both plug-ins and `grade`."""

import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self, TypeVar

from curverl import usercode
from curverl.errors import UserError, describe, excerpt
from curverl.grading.boxes import boxed_answer
from curverl.grading.config import GraderSettings
from curverl.grading.golds import alternatives
from curverl.grading.math.answers import MAX_ANSWER_CHARACTERS, TooCostly
from curverl.grading.math.equivalence import NeedsAlgebra, NoAlgebra, candidate_key, is_right
from curverl.grading.pool import Outcome, Pool
from curverl.weighting.groups import ROUNDING

log = logging.getLogger(__name__)

MATH_REVISION = 2  # Raised when `math` changes a verdict, so that stored samples are graded again.
MAX_COMPLETION_CHARACTERS = 4_000_000
_QUICK_CHARACTERS = 200  # Longer answers are read in a worker, under the deadline.
_CACHED_ANSWERS = 1 << 16

T = TypeVar("T")


class Verdict(NamedTuple):
    reward: float | None  # None if a user's grader failed, which is not a wrong answer
    timed_out: bool = False
    failure: str | None = None  # why grading failed


def _now(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def unit_reward(value: float) -> float | None:
    """The reward, with a rounding error at either end of [0, 1] taken off; None if it lies outside."""
    if not -ROUNDING <= value <= 1 + ROUNDING:
        return None
    return 1.0 if value >= 1 - ROUNDING else max(value, 0.0)


def _own_error(answer: str, reason: str) -> Verdict:
    """An error inside a built-in grader scores 0: were it left out, an answer could dodge its verdict."""
    log.warning("Grading the answer %s failed, so it counts as wrong: %s", excerpt(answer), reason)
    return Verdict(0.0, failure=reason)


def _right_or_wrong(answer: str, outcome: Outcome) -> Verdict:
    if outcome.status == "failed":
        return _own_error(answer, outcome.value)
    return Verdict(float(outcome.status == "ok" and outcome.value), timed_out=outcome.status != "ok")


def fingerprint(grader: str) -> str:
    """Changes whenever the verdicts of this `--grader` may."""
    return f"math {MATH_REVISION}" if grader == "math" else usercode.fingerprint(grader)


class Grader:
    """`submit` returns at once, so grading overlaps with sampling. `reads` holds the extras that it looks at."""

    def __init__(self, settings: GraderSettings | None = None) -> None:
        settings = settings or GraderSettings()
        self.name, self.reads = settings.grader, tuple[str, ...]()
        workers = settings.grader_workers or min(os.cpu_count() or 1, 8)
        math_deadline = (settings.grader_timeout if self.name == "math" else None) or 5
        self._algebra = self._pool = Pool("curverl.grading.math.algebra:start", (), math_deadline, workers)
        if self.name == "math-verify":
            self._pool = Pool("curverl.grading.handlers:math_verify", (), settings.grader_timeout or 30, workers)
        elif self.name != "math":
            self._pool = Pool(
                "curverl.grading.handlers:UsersFunction", (self.name,), settings.grader_timeout or 30, workers
            )
            self.reads = self._pool.warm()
        self._threads = ThreadPoolExecutor(workers, "curverl-grader")
        self._judge = lru_cache(_CACHED_ANSWERS)(self._judge_answer)
        self.candidate = lru_cache(_CACHED_ANSWERS)(self._candidate)

    def submit(
        self,
        completion: str,
        gold: Any,
        *,
        problem: str = "",
        row: Mapping[str, Any] | None = None,
        truncated: bool = False,
        thought_opened: bool = False,
    ) -> Future[Verdict]:
        """The verdict to come. `thought_opened` says that the prompt ends inside a thought."""
        if len(completion) > MAX_COMPLETION_CHARACTERS:
            raise UserError(f"a completion is over the limit of {MAX_COMPLETION_CHARACTERS:,} characters")
        if self.name == "math":
            return self.submit_answer(boxed_answer(completion, thought_opened), alternatives(gold))
        if self.name == "math-verify":
            return self._later(lambda: _right_or_wrong(completion, self._pool.call(completion, alternatives(gold))))

        extras = {"problem": problem, "row": row or {}, "truncated": truncated}
        return self._later(lambda: self._ask_users_function(completion, gold, {key: extras[key] for key in self.reads}))

    def _ask_users_function(self, completion: str, gold: object, extras: dict[str, object]) -> Verdict:
        status, value = self._pool.call(completion, gold, extras)
        if status != "ok":
            return Verdict(None, status == "costly", value)
        if (reward := unit_reward(value)) is None:
            raise UserError(
                f"--grader {self.name} returned {value!r} for the gold {excerpt(gold)}, but a reward must lie in "
                "[0, 1], with 1 for a right answer; rescale it, then run the command again"
            )
        return Verdict(reward)

    def submit_answer(self, answer: str | None, golds: tuple[str, ...]) -> Future[Verdict]:
        """The `math` verdict on what a box holds."""
        if not answer or not golds:
            return _now(Verdict(0.0))
        if len(answer) > MAX_ANSWER_CHARACTERS:
            return _now(Verdict(1.0) if answer in golds else Verdict(0.0, timed_out=True))
        return self._judge(answer, golds)

    def _judge_answer(self, answer: str, golds: tuple[str, ...]) -> Future[Verdict]:
        if max(map(len, (answer, *golds))) <= _QUICK_CHARACTERS:
            try:
                return _now(Verdict(float(is_right(answer, golds, NoAlgebra()))))
            except (NeedsAlgebra, TooCostly):
                pass
            except Exception as error:
                return _now(_own_error(answer, f"it raised {describe(error)}"))
        return self._later(lambda: _right_or_wrong(answer, self._algebra.call(answer, golds)))

    def _candidate(self, answer: str) -> Future[str]:
        """A key that equal answers share. One that cannot be read stands for itself."""
        if len(answer) <= _QUICK_CHARACTERS:
            with suppress(Exception):  # The worker has the algebra, and the last word.
                return _now(candidate_key(answer, NoAlgebra()))

        def ask() -> str:
            status, key = self._algebra.call(answer)
            return str(key) if status == "ok" else answer

        return self._later(ask) if len(answer) <= MAX_ANSWER_CHARACTERS else _now(answer)

    def _later(self, work: Callable[[], T]) -> Future[T]:
        return self._threads.submit(work)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._algebra.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _CallersThread(Grader):
    """Needs no thread of its own, so it also works while the interpreter shuts down."""

    def _later(self, work: Callable[[], T]) -> Future[T]:
        return _now(work())


@cache
def shared_grader(name: str = "math") -> Grader:
    return _CallersThread(GraderSettings.load(grader=name))


os.register_at_fork(after_in_child=shared_grader.cache_clear)


def grade(completion: str, gold: Any) -> bool:
    """Whether the last complete box of `completion` holds `gold`: text, a number or a list of alternatives."""
    if not isinstance(completion, str):
        raise UserError(f"completion must be text, not {type(completion).__name__}")
    return shared_grader().submit(completion, gold).result().reward == 1
