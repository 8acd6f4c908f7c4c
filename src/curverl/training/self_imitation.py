"""Self-imitation: a step also learns from stored successes of prompts that it did not draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curverl.advantages.rewards import Floats
from curverl.rollouts.groups import Group
from curverl.tasks.task import Prompt
from curverl.training.replay import ReplayStore

_IMITATION = 11  # Keeps these random numbers apart from the others of a seed.


@dataclass(frozen=True)
class SelfImitation:
    store: ReplayStore
    prompts: Sequence[Prompt]
    count: int
    seed: int

    def extend(self, step: int, groups: list[Group], advantages_BN: Floats) -> tuple[list[Group], Floats]:
        """A step's groups and advantages, and after them a group of one for each success that is imitated.

        Rules differ in scale, so each gets the sum of the positive advantages of an average group that has any.
        """
        positive_B = np.where(advantages_BN > 0, advantages_BN, 0).sum(1)
        if not positive_B.any():
            return groups, advantages_BN
        drawn = self.store.draw(self.count, np.random.default_rng([self.seed, _IMITATION, step]))
        imitated = [Group(self.prompts[prompt], [success], [1.0]) for prompt, success in drawn]
        added_KN = np.zeros((len(imitated), advantages_BN.shape[1]))
        added_KN[:, 0] = positive_B[positive_B > 0].mean()
        return groups + imitated, np.concatenate([advantages_BN, added_KN])
