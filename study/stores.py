"""Other ways to use a prompt's successes, tried in place of the trainer's own."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from curverl.grading.grader import Verdict
from curverl.rollouts.engine import Rollout
from curverl.rollouts.graded import Graded
from curverl.training import assembly, seeding
from curverl.training.curriculum import Curriculum
from curverl.training.replay import ReplayStore


def several(seed):
    """One of a prompt's last four distinct successes is replayed, at random."""
    kept, random = defaultdict(list), np.random.default_rng(seed)

    class Store(ReplayStore):
        def keep(self, prompt, tokens, shaping):
            super().keep(prompt, tokens, shaping)
            kept[prompt] = [*(own for own in kept[prompt] if own != tokens), tokens][-4:]

        def recall(self, prompt):
            if own := kept[prompt]:
                return Graded(Rollout(-1, -1, own[random.integers(len(own))]), "", Verdict(1.0))

    return [patch.object(seeding, "ReplayStore", Store)]


def returning(seed):
    """A quarter of each step goes to prompts that were once solved, and whose last group was all wrong."""
    lost, random = set(), np.random.default_rng(seed)

    class Store(ReplayStore):
        def remember(self, prompts, groups):
            super().remember(prompts, groups)
            for prompt, group in zip(prompts.tolist(), groups, strict=True):
                (lost.add if group.displaced else lost.discard)(prompt)

    class Draws(Curriculum):
        def draw(self, count):
            again = random.choice(np.array(sorted(lost), np.intp), min(count // 4, len(lost)), replace=False)
            return np.concatenate([super().draw(count - len(again)), again])

    return [patch.object(seeding, "ReplayStore", Store), patch.object(assembly, "Curriculum", Draws)]


@contextmanager
def swapped_in(name, seed):
    """`name` is that of a function above, or None for the trainer as it is."""
    with ExitStack() as stack:
        for swap in {"several": several, "returning": returning}[name](seed) if name else ():
            stack.enter_context(swap)
        yield
