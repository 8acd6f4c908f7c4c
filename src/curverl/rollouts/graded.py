"""Sampling with the grading overlapped, for training and evaluation alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from curverl.grading.grader import Verdict
from curverl.jsonl import Row
from curverl.rollouts.engine import Request, Rollout, RolloutEngine, SamplingParams
from curverl.tasks.task import Prompt, Response, Task


def verdict_columns(prompt: Prompt, verdict: Verdict) -> Row:
    """The reward, and of the rest what is out of the ordinary."""
    rest = verdict._asdict() | {"thought_opened": prompt.opens_thought, "shaping_sum": None}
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
        row |= {"completion": self.completion, "tokens": self.rollout.length, "truncated": self.rollout.truncated}
        return ({"task": problem.task} if problem.task else {}) | row | verdict_columns(prompt, self.verdict)


def graded_rollouts(
    engine: RolloutEngine,
    task: Task | Sequence[Task],
    prompts: Sequence[Prompt],
    requests: Sequence[Request],
    params: SamplingParams,
    step: int = 0,
    steps: int = 0,
) -> Iterator[Graded]:
    """The rollouts of `requests`, one for each of `prompts`, in the order in which they end.

    One task grades them all, or each prompt has its own.
    """
    tasks = task if isinstance(task, Sequence) else [task] * len(prompts)
    waiting: deque[tuple[Rollout, str, Future[Verdict]]] = deque()

    def collect() -> Graded:
        rollout, completion, verdict = waiting.popleft()
        return Graded(rollout, completion, verdict.result())

    for rollout in _generate(engine, prompts, requests, params):
        prompt, lengths = prompts[rollout.request], (rollout.length, params.max_new_tokens)
        completion = prompt.response_prefix + rollout.text
        response = Response(completion, rollout.truncated, rollout.tokens, *lengths, step, steps)
        waiting.append((rollout, completion, tasks[rollout.request].grade(prompt, response)))
        while waiting and (rollout.precedes_pause or waiting[0][2].done()):
            yield collect()
    while waiting:
        yield collect()


def _generate(
    engine: RolloutEngine, prompts: Sequence[Prompt], requests: Sequence[Request], params: SamplingParams
) -> Iterator[Rollout]:
    """Prompts that stop at the same texts are sampled together."""
    stops = [params.stop if prompt.stop is None else prompt.stop for prompt in prompts]
    for stop in dict.fromkeys(stops):
        own = [r if theirs == stop else replace(r, rollouts=()) for r, theirs in zip(requests, stops, strict=True)]
        yield from engine.generate(own, replace(params, stop=stop))
