"""A step's graded groups, drawn by all ranks together."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curverl.distributed import World
from curverl.errors import UserError, excerpt
from curverl.grading.settings import OnFailure
from curverl.rollouts.engine import Request, RolloutEngine, SamplingParams
from curverl.rollouts.graded import Graded, graded_rollouts
from curverl.rollouts.settings import GroupSettings
from curverl.tasks.task import Prompt, Task

log = logging.getLogger(__name__)

_TRAINING = 3  # Keeps these random numbers apart from the data order's and evaluation's.


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    members: list[Graded]
    rewards: list[float]  # NaN for a rollout that is left out

    @property
    def shaping(self) -> list[float]:
        return [member.verdict.shaping_sum for member in self.members]

    @property
    def has_gradient(self) -> bool:
        return len({reward for reward in self.rewards if not np.isnan(reward)}) > 1


@dataclass(frozen=True)
class Collector:
    settings: GroupSettings
    engine: RolloutEngine
    task: Task
    prompts: Sequence[Prompt]
    params: SamplingParams
    seed: int
    world: World
    steps: int
    on_failure: Mapping[str, OnFailure]  # by the name of the task

    def collect(
        self, step: int, drawn: Sequence[int], first_slot: int = 0, on_group: Callable[[int, Group], None] | None = None
    ) -> list[Group]:
        """A group for each of these places in `prompts`. Its randomness is that of its slot in the step.

        `on_group` gets each of this rank's groups, and its slot, as soon as it is graded.
        """
        size, world, prompts = self.settings.rollouts, self.world, [self.prompts[number] for number in drawn]
        requests = [
            Request(
                prompt.tokens,
                (self.seed, _TRAINING, step, first_slot + slot),
                range(size if slot % world.size == world.rank else 0),
            )
            for slot, prompt in enumerate(prompts)
        ]

        def own_groups() -> dict[int, Group]:
            members, groups = defaultdict[int, list[Graded]](list), {}
            for graded in graded_rollouts(self.engine, self.task, prompts, requests, self.params, step, self.steps):
                slot = graded.rollout.request
                (own := members[slot]).append(graded)
                if len(own) == size:
                    own.sort(key=lambda member: member.rollout.index)
                    groups[slot] = Group(prompts[slot], own, [self._reward(member, prompts[slot]) for member in own])
                    if on_group:
                        on_group(first_slot + slot, groups[slot])
            return groups

        groups = {slot: group for share in world.on_each(own_groups) for slot, group in share.items()}
        return [groups[slot] for slot in range(len(prompts))]

    def _reward(self, graded: Graded, prompt: Prompt) -> float:
        if graded.rollout.truncated and self.settings.truncated != "grade":
            return 0.0 if self.settings.truncated == "zero" else np.nan
        if graded.verdict.reward is None:
            return 0.0 if self.on_failure[prompt.problem.task] == "zero" else np.nan
        return graded.verdict.reward

    def report_failures(self, groups: list[Group]) -> None:
        """Warn of a step's failed gradings, and stop if they leave nothing to learn from."""
        for task in dict.fromkeys(group.prompt.problem.task for group in groups):
            own = [(g.prompt.problem, m.verdict) for g in groups if g.prompt.problem.task == task for m in g.members]
            if not (failed := [(problem, verdict) for problem, verdict in own if verdict.reward is None]):
                continue
            problem, verdict = failed[0]
            example = f"On problem {problem.id}{task and ' of ' + task} ({excerpt(problem.text)}), {verdict.failure}"
            if self.on_failure[task] == "zero":
                log.warning("The grader failed on %d responses, which count as wrong. %s", len(failed), example)
            elif len(failed) == len(groups) * self.settings.rollouts:
                raise UserError(
                    f"the grader failed on every response of a step. {example}. Fix it or give "
                    "--grader-failures zero, then run the command again"
                )
            else:
                log.warning(
                    "The grader failed on %d responses, which are left out of the reward (--grader-failures zero "
                    "counts them as wrong). %s", len(failed), example,
                )  # fmt: skip
