"""A curriculum and its estimator, stepped together as the loop steps them."""

from curverl.training.curriculum import Curriculum
from curverl.training.settings import CurriculumSettings


class Drawing:
    def __init__(self, estimator, prompts, rollouts=8, seed=0, ease=None, kernel=None, **settings):
        self.estimator = estimator
        self.curriculum = Curriculum(
            CurriculumSettings(**settings),
            prompts if isinstance(prompts, list) else [(prompts, 1)],
            rollouts,
            seed,
            estimator.weights_at,
            ease,
            kernel,
        )
        self.draw = self.curriculum.draw

    def advance(self, prompts, rewards):
        return self.curriculum.advance(prompts, self.estimator.advance(rewards, shares=self.curriculum.shares(prompts)))
