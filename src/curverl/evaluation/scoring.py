"""From samples to each problem's tally, grading each distinct answer once."""

import hashlib
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curverl.errors import UserError, excerpt
from curverl.evaluation.config import ScoreSettings
from curverl.evaluation.samples import Sample, read_samples
from curverl.grading.boxes import last_box
from curverl.grading.golds import alternatives
from curverl.grading.graders import Grader, Verdict
from curverl.stats.scores import Tally, summarise

log = logging.getLogger(__name__)

_IN_FLIGHT = 2048


@dataclass(slots=True)
class _Problem:
    gold: Any
    where: str
    counts: Counter[str] = field(default_factory=Counter)  # by answer; "" stands for none
    correct: Counter[str] = field(default_factory=Counter)


class _Scorer:
    def __init__(self, grader: Grader, stored_rewards: bool) -> None:
        self.grader, self.stored_rewards = grader, stored_rewards
        self.problems: dict[tuple[str, str], _Problem] = {}
        self.pending: deque[tuple[_Problem, str, int, Future[Verdict]]] = deque()
        self.asked: dict[bytes, Future[Verdict]] = {}
        self.timeouts, self.failures = 0, Counter[str]()

    def add(self, sample: Sample) -> None:
        problem = self._problem(sample)
        answer = last_box(sample.completion) or ""
        if self.grader.name != "math" and not answer:  # Other graders need no box, so the whole text votes.
            answer = sample.completion.strip()
            answer = answer if len(answer) <= 200 else f"\\text{{{hashlib.sha256(ascii(answer).encode()).hexdigest()}}}"
        if self.stored_rewards:
            self._count(problem, answer, 1, _stored(sample))
        elif self.grader.name == "math":
            problem.counts[answer] += 1
        else:
            text, truncated = (
                str(sample.row.get("problem", "")),
                sample.row.get("truncated") in (True, "True", "true"),
            )
            key = hashlib.sha256(ascii((sample[1:5], truncated)).encode()).digest()
            if key not in self.asked:
                if len(self.asked) > 64 * _IN_FLIGHT:
                    self.asked.clear()
                self.asked[key] = self.grader.submit(
                    sample.completion, sample.gold, problem=text, row=sample.row, truncated=truncated
                )
            self._await(problem, answer, 1, self.asked[key])

    def _problem(self, sample: Sample) -> _Problem:
        problem = self.problems.get((sample.benchmark, sample.problem_id))
        if problem is None:
            if not alternatives(sample.gold):
                raise UserError(f"{sample.where}: the gold is empty; fill it in, or remove this problem's samples")
            problem = self.problems[sample.benchmark, sample.problem_id] = _Problem(sample.gold, sample.where)
        elif problem.gold != sample.gold and alternatives(problem.gold) != alternatives(sample.gold):
            raise UserError(
                f"{sample.where}: problem {excerpt(sample.problem_id)} has the gold {excerpt(sample.gold)} here and "
                f"{excerpt(problem.gold)} at {problem.where}; give each problem its own problem_id"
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
        if verdict.reward is None:
            self.failures[f"{problem.where}: {verdict.failure}"] += count
            return
        problem.counts[answer] += count
        if verdict.reward == 1:
            problem.correct[answer] += count

    def finish(self) -> dict[str, list[Tally]]:
        if self.grader.name == "math" and not self.stored_rewards:
            for problem in self.problems.values():
                golds, counts, problem.counts = alternatives(problem.gold), problem.counts, Counter()
                for answer, count in counts.items():
                    self._await(problem, answer, count, self.grader.submit_answer(answer, golds))
        self._settle(0)
        if self.timeouts:
            log.warning("%d samples ran out of grading time or memory", self.timeouts)
        if self.failures:
            log.warning(
                "The grader failed on %d samples, which are left out. For the problem at %s",
                self.failures.total(),
                next(iter(self.failures)),
            )
        keys = self._candidate_keys()
        benchmarks: dict[str, list[Tally]] = defaultdict(list)
        for (benchmark, problem_id), problem in sorted(self.problems.items()):
            if not problem.counts:
                raise UserError(f"{problem.where}: the grader failed on every sample of this problem; fix the grader")
            votes, right = Counter[str](), Counter[str]()
            for answer, count in problem.counts.items():
                votes[keys[answer]] += count
                right[keys[answer]] += problem.correct[answer]
            candidates = sorted((count, right[key] / count) for key, count in votes.items() if key)
            benchmarks[benchmark].append(Tally(problem_id, votes.total(), right.total(), candidates))
        return benchmarks

    def _candidate_keys(self) -> dict[str, str]:
        answers = list({answer for problem in self.problems.values() for answer in problem.counts if answer})
        keys = {"": ""}
        for start in range(0, len(answers), _IN_FLIGHT):
            asked = {answer: self.grader.candidate(answer) for answer in answers[start : start + _IN_FLIGHT]}
            keys |= {answer: key.result() for answer, key in asked.items()}
        return keys


def _stored(sample: Sample) -> Verdict:
    reward = sample.row.get("reward", "")
    if reward is None:
        return Verdict(None, failure=sample.row.get("failure") or "no reward")
    try:
        if 0 <= float(reward) <= 1:
            return Verdict(float(reward), bool(sample.row.get("timed_out")))
    except (TypeError, ValueError):
        pass
    raise UserError(f"{sample.where}: --stored-rewards needs a reward in [0, 1], not {excerpt(reward)}")


def tally(samples: Iterable[Sample], grader: Grader, stored_rewards: bool = False) -> dict[str, list[Tally]]:
    """By benchmark. A sample is correct if its reward is 1."""
    scorer = _Scorer(grader, stored_rewards)
    for sample in samples:
        scorer.add(sample)
    return scorer.finish()


def score(paths: Sequence[Path], settings: ScoreSettings) -> dict[str, Any]:
    with Grader(settings) as grader:
        tallies = tally(read_samples(paths), grader, settings.stored_rewards)
    if not tallies:
        raise UserError(f"{paths[0]} holds no samples; each line needs problem_id, gold and completion")
    return summarise(tallies, settings.k, settings.majority)
