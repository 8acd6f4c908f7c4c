"""Sampling with the grading overlapped, for training and evaluation alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from curverl.grading.grader import Verdict
from curverl.jsonl import Row
from curverl.rollouts.engine import Request, Rollout, RolloutEngine, SamplingParams
from curverl.tasks.task import Prompt, Task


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
        """As a file of samples holds it."""
        problem = prompt.problem
        row = {"problem_id": problem.id, "sample": self.rollout.index, "problem": problem.text, "gold": problem.gold}
        row |= {"completion": self.completion, "tokens": len(self.rollout.tokens), "truncated": self.rollout.truncated}
        return row | verdict_columns(prompt, self.verdict)


def graded_rollouts(
    engine: RolloutEngine, task: Task, prompts: Sequence[Prompt], requests: Sequence[Request], params: SamplingParams
) -> Iterator[Graded]:
    """The rollouts of `requests`, one for each of `prompts`, in the order in which they end."""
    waiting: deque[tuple[Rollout, str, Future[Verdict]]] = deque()

    def collect() -> Graded:
        rollout, completion, verdict = waiting.popleft()
        return Graded(rollout, completion, verdict.result())

    for rollout in engine.generate(requests, params):
        prompt = prompts[rollout.request]
        completion = prompt.response_prefix + rollout.text
        waiting.append((rollout, completion, task.grade(prompt, completion, rollout.truncated)))
        while waiting and waiting[0][2].done():
            yield collect()
    while waiting:
        yield collect()
