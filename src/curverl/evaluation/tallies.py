"""From samples to each problem's tally, grading each distinct answer once."""

import hashlib
import logging
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.evaluation.samples import Sample
from curverl.evaluation.settings import ScoreSettings
from curverl.grading.boxes import after_thought, last_box
from curverl.grading.golds import alternatives
from curverl.grading.grader import Grader, Submission, Verdict, unit_reward
from curverl.grading.math.grader import MathGrader
from curverl.grading.registry import shared_grader
from curverl.jsonl import Row
from curverl.stats.scores import Tally

log = logging.getLogger(__name__)

_IN_FLIGHT = 2048


@dataclass(slots=True)
class _Problem:
    gold: object
    where: str
    counts: Counter[str] = field(default_factory=Counter)  # by answer; "" stands for none
    correct: Counter[str] = field(default_factory=Counter)


class Scorer:
    """`add` each sample, then `finish`. A sample is correct if its reward is 1."""

    def __init__(self, grader: Grader | None, settings: ScoreSettings, needs_box: bool) -> None:
        """Without a grader, stored rewards count. Without `needs_box`, a sample with no box votes with all its text."""
        self.grader, self.settings, self.needs_box = grader, settings, needs_box
        self.grades_boxes, self.is_users = isinstance(grader, MathGrader), usercode.is_reference(settings.grader)
        self.maths = cast(MathGrader, grader if self.grades_boxes else shared_grader("math"))
        self.needs_gold = grader is not None and not (settings.raw_gold and self.is_users)
        self.problems: dict[tuple[str, str], _Problem] = {}
        self.pending: deque[tuple[_Problem, str, int, Future[Verdict]]] = deque()
        self.asked: dict[bytes, Future[Verdict]] = {}
        self.samples = self.timeouts = self.ungraded = 0
        self.failures = Counter[str]()

    def add(self, sample: Sample) -> None:
        problem, text = self._problem(sample), after_thought(sample.completion, sample.says("thought_opened"))
        self.samples += 1
        answer = last_box(text) or ""
        if not (self.needs_box or answer):
            answer = text.strip()
            answer = answer if len(answer) <= 200 else f"\\text{{{hashlib.sha256(ascii(answer).encode()).hexdigest()}}}"
        if self.grader is None:
            self._count(problem, answer, 1, _stored(sample))
        elif self.grades_boxes:
            problem.counts[answer] += 1
        else:
            self._await(problem, answer, 1, self._ask(self.grader, sample))

    def _ask(self, grader: Grader, sample: Sample) -> Future[Verdict]:
        """Once for samples that are the same in all that the grader reads."""
        extras: Row = {"problem": str(sample.row.get("problem", "")), "truncated": sample.says("truncated")}
        extras["row"] = sample.data_row or sample.row
        read = sample.completion, sample.gold, [extras[name] for name in grader.reads]
        if (key := hashlib.sha256(ascii(read).encode()).digest()) not in self.asked:
            if len(self.asked) > 64 * _IN_FLIGHT:
                self.asked.clear()
            self.asked[key] = grader.submit(Submission(sample.completion, sample.gold, **extras))
        return self.asked[key]

    def _problem(self, sample: Sample) -> _Problem:
        problem = self.problems.get((sample.benchmark, sample.problem_id))
        if problem is None:
            if self.needs_gold and not alternatives(sample.gold):
                raw = ", or give --raw-gold" * self.is_users
                raise UserError(f"{sample.where}: the gold is empty; fill it in, or remove this problem's samples{raw}")
            problem = self.problems[sample.benchmark, sample.problem_id] = _Problem(sample.gold, sample.where)
        elif problem.gold != sample.gold and (
            self.settings.raw_gold or alternatives(problem.gold) != alternatives(sample.gold)
        ):
            raise UserError(
                f"{sample.where}: problem {excerpt(sample.problem_id)} has the gold {excerpt(sample.gold)} here and "
                f"{excerpt(problem.gold)} at {problem.where}; give each problem its own id, or choose --id-column"
            )
        return problem

    def _await(self, problem: _Problem, answer: str, count: int, verdict: Future[Verdict]) -> None:
        self.pending.append((problem, answer, count, verdict))
        self._settle(_IN_FLIGHT)

    def _settle(self, leave: int) -> None:
        while len(self.pending) > leave:
            problem, answer, count, verdict = self.pending.popleft()
            self._count(problem, answer, count, verdict.result())

    def _count(self, problem: _Problem, answer: str, count: int, verdict: Verdict) -> None:
        self.timeouts += count * verdict.timed_out
        if verdict.failure:
            self.failures[f"{problem.where}, {verdict.failure}"] += count
        if verdict.reward is None:
            self.ungraded += count
            if self.settings.grader_failures == "leave-out":
                return
        problem.counts[answer] += count
        if verdict.reward == 1:
            problem.correct[answer] += count

    def finish(self) -> dict[str, list[Tally]]:
        """Each benchmark's tallies."""
        if self.grades_boxes:
            for problem in self.problems.values():
                golds, counts, problem.counts = alternatives(problem.gold), problem.counts, Counter()
                for answer, count in counts.items():
                    self._await(problem, answer, count, self.maths.submit_answer(answer, golds))
        self._settle(0)
        self._warn()
        keys = self._candidate_keys()
        benchmarks: dict[str, list[Tally]] = defaultdict(list)
        for (benchmark, problem_id), problem in sorted(self.problems.items()):
            if not problem.counts:
                raise UserError(f"{problem.where}: every grading of this problem failed; give --grader-failures zero")
            votes, right = Counter[str](), Counter[str]()
            for answer, count in problem.counts.items():
                votes[keys[answer]] += count
                right[keys[answer]] += problem.correct[answer]
            candidates = sorted((count, right[key] / count) for key, count in votes.items() if key)
            benchmarks[benchmark].append(Tally(problem_id, votes.total(), right.total(), candidates))
        return benchmarks

    def _warn(self) -> None:
        if self.timeouts:
            log.warning("%d samples ran out of grading time or memory", self.timeouts)
        if self.failures:
            example = f"For the problem at {next(iter(self.failures))}"
            if self.ungraded == self.samples and len(self.problems) > 1:
                raise UserError(f"the grader failed on every sample. {example}. Fix it, then run the command again")
            is_left_out = self.ungraded and self.settings.grader_failures == "leave-out"
            fate = "are left out, and that can raise the scores" if is_left_out else "count as wrong"
            log.warning(
                "The grader failed on %d of %d samples, which %s. %s",
                self.failures.total(),
                self.samples,
                fate,
                example,
            )
        unboxed = sum(problem.counts[""] for problem in self.problems.values())
        if self.needs_box and 2 * unboxed > self.samples:
            log.warning(
                "%d of the %d samples have no answer in \\boxed{}. The math grader counts them as wrong; "
                "--grader math-verify needs no box", unboxed, self.samples,
            )  # fmt: skip

    def _candidate_keys(self) -> dict[str, str]:
        answers = list({answer for problem in self.problems.values() for answer in problem.counts if answer})
        keys = {"": ""}
        for start in range(0, len(answers), _IN_FLIGHT):
            asked = {answer: self.maths.candidate(answer) for answer in answers[start : start + _IN_FLIGHT]}
            keys |= {answer: key.result() for answer, key in asked.items()}
        return keys


def _stored(sample: Sample) -> Verdict:
    reward = sample.row.get("reward", "")
    if reward is None:
        return Verdict(None, failure=sample.row.get("failure") or "no reward")
    with suppress(TypeError, ValueError, OverflowError):
        if (unit := unit_reward(float(reward))) is not None:
            return Verdict(unit, sample.says("timed_out"), sample.row.get("failure") or None)
    raise UserError(f"{sample.where}: --stored-rewards needs a reward in [0, 1], not {excerpt(reward)}")
