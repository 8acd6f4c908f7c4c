"""Shaping terms, which rank a group's rollouts and have no part in its pass rate."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from curverl.grading.formats import AnswerFormat
from curverl.grading.functions import Caller
from curverl.grading.grader import Deferred, Grader, Submission, Verdict
from curverl.grading.pool import Outcome, Workers
from curverl.grading.settings import READY_TERMS, Term

log = logging.getLogger(__name__)


class Shaped:
    """A grader whose verdicts also hold each term's value, and their weighted sum."""

    def __init__(self, grader: Grader, terms: Sequence[Term], form: AnswerFormat, workers: Workers) -> None:
        self.name, self.fingerprint = grader.name, grader.fingerprint
        self.grader, self._terms, self._form = grader, terms, form
        self._callers = {t.name: Caller(t.spec, workers, is_shaping=True) for t in terms if t.spec not in READY_TERMS}
        self._warned: set[tuple[str, str]] = set()

    @property
    def reads(self) -> tuple[str, ...]:
        theirs = (name for caller in self._callers.values() for name in caller.reads)
        return tuple(dict.fromkeys([*self.grader.reads, *theirs, "tokens"]))

    def submit(self, submission: Submission) -> Future[Verdict]:
        verdict = self.grader.submit(submission)
        asked = {name: own.submit(submission) for name, own in self._callers.items() if "correct" not in own.reads}
        parts = [verdict.done, *(future.done for future in asked.values())]
        return Deferred(
            lambda: all(done() for done in parts), lambda: self._shaped(submission, verdict.result(), asked)
        )

    def _shaped(self, submission: Submission, verdict: Verdict, asked: dict[str, Future[Outcome]]) -> Verdict:
        submission, values = replace(submission, correct=verdict.reward == 1), dict[str, float | None]()
        for name, spec, _ in self._terms:
            if spec in READY_TERMS:
                values[name] = self._ready(spec, submission)
            else:
                values[name] = self._value(name, (asked.get(name) or self._callers[name].submit(submission)).result())
        total = sum(term.weight * (values[term.name] or 0) for term in self._terms)
        return verdict._replace(shaping=values, shaping_sum=total)

    def _ready(self, name: str, submission: Submission) -> float:
        if name == "format":
            return float(self._form.extract(submission.completion, submission.thought_opened) is not None)
        # For right answers alone: among wrong ones, it would teach giving up.
        return submission.correct * max(1 - submission.tokens / submission.max_tokens, 0)

    def _value(self, name: str, outcome: Outcome) -> float | None:
        status, value = outcome
        if status == "ok" and (value is None or math.isfinite(value)):
            return None if value is None else float(value)
        reason = f"it returned {value}" if status == "ok" else value
        if (kind := (name, reason.partition(":")[0][:30])) not in self._warned and len(self._warned) < 20:
            self._warned.add(kind)
            log.warning("The shaping term %s adds nothing where it fails, as now: %s", name, reason)
        return None

    def close(self) -> None:
        self.grader.close()
        for caller in self._callers.values():
            caller.close()
