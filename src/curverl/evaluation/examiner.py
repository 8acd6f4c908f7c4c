"""Sampling with the grading overlapped, for training and evaluation alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from curverl.engine.rollouts import Decoding, Request, Rollout, Sampler
from curverl.grading.graders import Grader, Verdict
from curverl.jsonl import Row
from curverl.problems.dataset import Problem


@dataclass(frozen=True)
class Graded:
    rollout: Rollout
    completion: str
    verdict: Verdict

    def row(self, problem: Problem) -> Row:
        row = {"problem_id": problem.id, "sample": self.rollout.index, "problem": problem.text, "gold": problem.gold}
        row |= {"completion": self.completion, "reward": self.verdict.reward, "tokens": len(self.rollout.tokens)}
        row |= {"truncated": self.rollout.truncated}
        return row | {key: value for key, value in self.verdict._asdict().items() if value and key != "reward"}


@dataclass(frozen=True)
class Examiner:
    sampler: Sampler
    grader: Grader
    decoding: Decoding
    response_prefix: str

    def examine(self, problems: Sequence[Problem], requests: Sequence[Request]) -> Iterator[Graded]:
        waiting: deque[tuple[Rollout, str, Future[Verdict]]] = deque()

        def collect() -> Graded:
            rollout, completion, verdict = waiting.popleft()
            return Graded(rollout, completion, verdict.result())

        for rollout in self.sampler.sample(requests, self.decoding):
            problem, completion = problems[rollout.request], self.response_prefix + rollout.text
            verdict = self.grader.submit(
                completion, problem.gold, problem=problem.text, row=problem.row, truncated=rollout.truncated
            )
            waiting.append((rollout, completion, verdict))
            while waiting and waiting[0][2].done():
                yield collect()
        while waiting:
            yield collect()
