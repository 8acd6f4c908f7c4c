"""What training has shown of each prompt."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curverl.advantages.estimator import Preview
from curverl.advantages.rewards import Floats, Ints
from curverl.jsonl import Row
from curverl.training.kernel import Kernel

_KEPT = 0.5  # of a prompt's evidence at its next visit, since the policy has moved in between
_PRIOR_ROLLOUTS = 1.0


class Evidence:
    def __init__(self, prompts: int, kernel: Kernel | None) -> None:
        self.kernel = kernel
        # Fading sums over a prompt's visits: passes, rollouts, weights, and visits with a gradient.
        self._sums = np.zeros((4, prompts))

    def record(self, prompts: Ints, preview: Preview) -> None:
        self._sums[:, prompts] *= _KEPT
        seen = preview.rates * preview.sizes, preview.sizes, preview.weights * preview.useful, preview.useful
        for sums, values in zip(self._sums, seen, strict=True):
            np.add.at(sums, prompts, values)

    def beliefs(self) -> tuple[Floats, Floats]:
        """Each pass rate's Beta(a, b): its own evidence, on a prior from its neighbours or from all prompts."""
        passes, rollouts = self._sums[:2]
        prior = np.full(len(passes), (passes.sum() + 0.5) / (rollouts.sum() + 1))
        if self.kernel:
            prior = (self.kernel.pool(passes) + prior) / (self.kernel.pool(rollouts) + 1)
        return passes + _PRIOR_ROLLOUTS * prior, np.maximum(rollouts - passes, 0) + _PRIOR_ROLLOUTS * (1 - prior)

    def rates(self) -> Floats:
        a, b = self.beliefs()
        return a / (a + b)

    def shared_weights(self, prompts: Ints, own: Floats) -> Floats:
        """Half a group's own weight and half that of similar prompts, as far as there is evidence of it."""
        assert self.kernel is not None
        weights, visits = (self.kernel.pool(sums)[prompts] for sums in self._sums[2:])
        return (own + (weights + own) / (visits + 1)) / 2

    def state_dict(self) -> Row:
        seen = np.flatnonzero(self._sums[1])
        return {"prompts": seen.tolist(), "sums": self._sums[:, seen].tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums[:] = 0
        if max(state["prompts"], default=0) < self._sums.shape[1]:  # Else it is of another reading of the data.
            self._sums[:, state["prompts"]] = state["sums"]
