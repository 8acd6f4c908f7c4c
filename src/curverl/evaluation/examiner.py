"""Sampling with the grading overlapped, for training and evaluation alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from curverl.engine.rollouts import Decoding, Request, Rollout, Sampler
from curverl.grading.graders import Grader, Verdict
from curverl.jsonl import Row
from curverl.problems.prompts import Prompt


def submit(grader: Grader, prompt: Prompt, completion: str, truncated: bool) -> Future[Verdict]:
    problem = prompt.problem
    return grader.submit(
        completion, problem.gold, problem=problem.text, row=problem.row, truncated=truncated,
        thought_opened=prompt.opens_thought,
    )  # fmt: skip


def verdict_columns(prompt: Prompt, verdict: Verdict) -> Row:
    """The reward, and of the rest what is out of the ordinary."""
    rest = verdict._asdict() | {"thought_opened": prompt.opens_thought}
    return {"reward": verdict.reward} | {key: value for key, value in rest.items() if value}


@dataclass(frozen=True)
class Graded:
    rollout: Rollout
    completion: str
    verdict: Verdict

    def row(self, prompt: Prompt) -> Row:
        problem = prompt.problem
        row = {"problem_id": problem.id, "sample": self.rollout.index, "problem": problem.text, "gold": problem.gold}
        row |= {"completion": self.completion, "tokens": len(self.rollout.tokens), "truncated": self.rollout.truncated}
        return row | verdict_columns(prompt, self.verdict)


@dataclass(frozen=True)
class Examiner:
    sampler: Sampler
    grader: Grader
    decoding: Decoding
    response_prefix: str

    def examine(self, prompts: Sequence[Prompt], requests: Sequence[Request]) -> Iterator[Graded]:
        waiting: deque[tuple[Rollout, str, Future[Verdict]]] = deque()

        def collect() -> Graded:
            rollout, completion, verdict = waiting.popleft()
            return Graded(rollout, completion, verdict.result())

        for rollout in self.sampler.sample(requests, self.decoding):
            completion = self.response_prefix + rollout.text
            verdict = submit(self.grader, prompts[rollout.request], completion, rollout.truncated)
            waiting.append((rollout, completion, verdict))
            while waiting and waiting[0][2].done():
                yield collect()
        while waiting:
            yield collect()
