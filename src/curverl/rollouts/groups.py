"""A step's graded groups, drawn by all ranks together."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curverl.distributed import World
from curverl.errors import UserError, excerpt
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

    def collect(self, step: int, drawn: Sequence[int], first_slot: int = 0) -> list[Group]:
        """A group for each of these places in `prompts`. Its randomness is that of its slot in the step."""
        size, world, prompts = self.settings.rollouts, self.world, [self.prompts[number] for number in drawn]
        requests = [
            Request(
                prompt.tokens,
                (self.seed, _TRAINING, step, first_slot + slot),
                range(size if slot % world.size == world.rank else 0),
            )
            for slot, prompt in enumerate(prompts)
        ]
        shares = world.on_each(lambda: list(graded_rollouts(self.engine, self.task, prompts, requests, self.params)))
        graded = sorted((g for share in shares for g in share), key=lambda g: (g.rollout.request, g.rollout.index))
        members = [graded[start : start + size] for start in range(0, len(graded), size)]
        return [Group(p, own, [self._reward(g) for g in own]) for p, own in zip(prompts, members, strict=True)]

    def _reward(self, graded: Graded) -> float:
        if graded.rollout.truncated and self.settings.truncated != "grade":
            return 0.0 if self.settings.truncated == "zero" else np.nan
        if graded.verdict.reward is None:
            return 0.0 if self.settings.grader_failures == "zero" else np.nan
        return graded.verdict.reward

    def report_failures(self, groups: list[Group]) -> None:
        """Warn of a step's failed gradings, and stop if they leave nothing to learn from."""
        failed = [
            (group.prompt.problem, g.verdict.failure)
            for group in groups
            for g in group.members
            if g.verdict.reward is None
        ]
        if failed:
            problem, failure = failed[0]
            example = f"On problem {problem.id} ({excerpt(problem.text)}), {failure}"
            if self.settings.grader_failures == "zero":
                log.warning("The grader failed on %d responses, which count as wrong. %s", len(failed), example)
                return
            if len(failed) == len(groups) * self.settings.rollouts:
                raise UserError(
                    f"the grader failed on every response of a step. {example}. Fix it or give "
                    "--grader-failures zero, then run the command again"
                )
            log.warning(
                "The grader failed on %d responses, which are left out of the reward (--grader-failures zero counts "
                "them as wrong). %s",
                len(failed),
                example,
            )
