"""A step's graded groups, drawn by all ranks together."""

import logging
from dataclasses import dataclass

import numpy as np

from curverl.engine.rollouts import Request
from curverl.engine.team import Team
from curverl.errors import UserError, excerpt
from curverl.evaluation.examiner import Examiner, Graded
from curverl.problems.prompts import Prompt
from curverl.training.config import TrainConfig
from curverl.weighting.selection import Selector

log = logging.getLogger(__name__)

_TRAINING = 3  # Keeps these random numbers apart from the data order's and evaluation's.


@dataclass(frozen=True)
class Group:
    number: int  # the prompt's place in the training set
    prompt: Prompt
    members: list[Graded]
    rewards: list[float]  # NaN for a rollout that is left out

    @property
    def has_gradient(self) -> bool:
        return len({reward for reward in self.rewards if not np.isnan(reward)}) > 1


@dataclass(frozen=True)
class Collector:
    config: TrainConfig
    prompts: list[Prompt]
    selector: Selector
    examiner: Examiner
    team: Team

    def collect(self, step: int) -> list[Group]:
        config, groups = self.config, list[Group]()
        for _ in range(config.refill_cap if config.refill else 1):
            groups += self._round(step, len(groups), self.selector.draw(config.prompts).tolist())
            if sum(group.has_gradient for group in groups) >= config.prompts:
                break
        self._report_failures(groups)
        return groups

    def _round(self, step: int, first_slot: int, numbers: list[int]) -> list[Group]:
        config, prompts = self.config, [self.prompts[number] for number in numbers]
        requests = [
            Request(
                prompt.tokens,
                (config.seed, _TRAINING, step, first_slot + slot),
                range(config.rollouts if slot % self.team.size == self.team.rank else 0),
            )
            for slot, prompt in enumerate(prompts)
        ]
        shares = self.team.each(lambda: list(self.examiner.examine(prompts, requests)))
        graded = sorted((g for share in shares for g in share), key=lambda g: (g.rollout.request, g.rollout.index))
        members = [graded[start : start + config.rollouts] for start in range(0, len(graded), config.rollouts)]
        return [
            Group(n, p, own, [self._reward(g) for g in own])
            for n, p, own in zip(numbers, prompts, members, strict=True)
        ]

    def _reward(self, graded: Graded) -> float:
        if graded.rollout.truncated and self.config.truncated != "grade":
            return 0.0 if self.config.truncated == "zero" else np.nan
        if graded.verdict.reward is None:
            return 0.0 if self.config.grader_failures == "zero" else np.nan
        return graded.verdict.reward

    def _report_failures(self, groups: list[Group]) -> None:
        failed = [
            (group.prompt.problem, g.verdict.failure)
            for group in groups
            for g in group.members
            if g.verdict.reward is None
        ]
        if failed:
            problem, failure = failed[0]
            example = f"On problem {problem.id} ({excerpt(problem.text)}), {failure}"
            if self.config.grader_failures == "zero":
                log.warning("The grader failed on %d responses, which count as wrong. %s", len(failed), example)
                return
            if len(failed) == len(groups) * self.config.rollouts:
                raise UserError(
                    f"--grader {self.config.grader} failed on every response of a step. {example}. Fix it or give "
                    "--grader-failures zero, then run the command again"
                )
            log.warning(
                "The grader failed on %d responses, which are left out of the reward (--grader-failures zero counts "
                "them as wrong). %s",
                len(failed),
                example,
            )
