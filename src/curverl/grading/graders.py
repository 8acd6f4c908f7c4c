"""The one grader behind training, evaluation, both plug-ins and `grade`."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self, TypeVar

from curverl.errors import UserError
from curverl.grading.boxes import last_box
from curverl.grading.config import GraderSettings
from curverl.grading.golds import alternatives
from curverl.grading.math.answers import MAX_ANSWER_CHARACTERS, TooCostly
from curverl.grading.math.equivalence import NeedsAlgebra, NoAlgebra, candidate_key, is_right
from curverl.grading.pool import Outcome, Pool

MAX_COMPLETION_CHARACTERS = 4_000_000
_QUICK_CHARACTERS = 200  # Longer answers are read in a worker, under the deadline.
_CACHED_ANSWERS = 1 << 16

T = TypeVar("T")


class Verdict(NamedTuple):
    reward: float | None  # None if a user's grader failed, which is not a wrong answer
    timed_out: bool = False
    failure: str | None = None


def _now(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _right_or_wrong(outcome: Outcome) -> Verdict:
    return Verdict(float(outcome.status == "ok" and outcome.value), timed_out=outcome.status != "ok")


class Grader:
    """`submit` returns at once, so grading overlaps with sampling."""

    def __init__(self, settings: GraderSettings | None = None) -> None:
        settings = settings or GraderSettings()
        self.name = settings.grader
        workers = settings.grader_workers or min(os.cpu_count() or 1, 8)
        math_deadline = (settings.grader_timeout if self.name == "math" else None) or 5
        self._algebra = self._pool = Pool("curverl.grading.math.algebra:start", (), math_deadline, workers)
        if self.name == "math-verify":
            self._pool = Pool("curverl.grading.handlers:math_verify", (), settings.grader_timeout or 30, workers)
        elif self.name != "math":
            self._pool = Pool(
                "curverl.grading.handlers:users_function", (self.name,), settings.grader_timeout or 30, workers
            )
            self._pool.warm()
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
    ) -> Future[Verdict]:
        if len(completion) > MAX_COMPLETION_CHARACTERS:
            raise UserError(f"a completion is over the limit of {MAX_COMPLETION_CHARACTERS:,} characters")
        if self.name == "math":
            return self.submit_answer(last_box(completion), alternatives(gold))
        if self.name == "math-verify":
            return self._later(lambda: _right_or_wrong(self._pool.call(completion, alternatives(gold))))

        def ask_users_function() -> Verdict:
            status, value = self._pool.call(
                completion, gold, {"problem": problem, "row": row or {}, "truncated": truncated}
            )
            return Verdict(value) if status == "ok" else Verdict(None, status == "costly", value)

        return self._later(ask_users_function)

    def submit_answer(self, answer: str | None, golds: tuple[str, ...]) -> Future[Verdict]:
        """The `math` verdict on what a box holds."""
        if not answer or not golds:
            return _now(Verdict(0.0))
        if len(answer) > MAX_ANSWER_CHARACTERS:
            return _now(Verdict(1.0) if answer in golds else Verdict(0.0, timed_out=True))
        return self._judge(answer, golds)

    def _judge_answer(self, answer: str, golds: tuple[str, ...]) -> Future[Verdict]:
        if max(map(len, (answer, *golds))) <= _QUICK_CHARACTERS:
            with suppress(NeedsAlgebra, TooCostly):
                return _now(Verdict(float(is_right(answer, golds, NoAlgebra()))))
        return self._later(lambda: _right_or_wrong(self._algebra.call(answer, golds)))

    def _candidate(self, answer: str) -> Future[str]:
        """A key that equal answers share. One that is too costly to read stands for itself."""
        if len(answer) <= _QUICK_CHARACTERS:
            with suppress(NeedsAlgebra, TooCostly):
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
