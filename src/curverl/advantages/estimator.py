"""The Estimator: rewards in, advantages out, and the memory between steps."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from curverl.advantages.calculus import Function
from curverl.advantages.references import REFERENCES
from curverl.advantages.rewards import (
    Batch,
    Bools,
    Floats,
    GroupIds,
    GroupStats,
    Ints,
    Numbers,
    evenly_by_mass,
    gather,
    is_tensor,
)
from curverl.advantages.rules import Rule, make_rule
from curverl.errors import UserError, describe, excerpt
from curverl.jsonl import Row

# Each takes a state of one version to the next.
MIGRATIONS: tuple[Callable[[Mapping[str, Any]], Mapping[str, Any]], ...] = ()


@dataclass(frozen=True)
class Preview:
    """What `Estimator.preview` returns. `advantages` has the rewards' shape and type.

    `groups` has the ids, and in their order `rates`, `sizes`, `useful` and `weights` have one entry a group.
    """

    groups: list[Hashable]
    rates: Floats
    sizes: Ints
    useful: Bools
    weights: Floats  # 0 for a group with no gradient
    advantages: Any


class Estimator:
    """Turns each step's rewards into advantages A = w (r - p).

    `rule` is a name, a `FILE.py:NAME`, a `Rule` or a function w(p), and `options` are the rule's own.
    `window` is the number of earlier steps that a reference remembers. `binarize` counts any reward above 0 as
    a pass, where otherwise rewards outside [0, 1] are refused.
    """

    def __init__(
        self, rule: str | Rule | Function = "curverl", window: int = 10, *, binarize: bool = False, **options: object
    ) -> None:
        if not isinstance(window, int | np.integer) or isinstance(window, bool) or not 0 <= window <= sys.maxsize:
            raise UserError(f"window must be a whole number of steps, from 0 to 2^63 - 1, not {excerpt(window)}")
        if not isinstance(binarize, bool):
            raise UserError(f"binarize must be true or false, not {binarize!r}")
        self.rule = make_rule(rule, options)
        self.window = int(window) if self.rule.reference else 0
        self._reference = REFERENCES[self.rule.reference or "histogram"](self.window)
        self._binarize = binarize
        self._planned: int | None = None

    def step(
        self,
        rewards: Numbers,
        groups: GroupIds | None = None,
        *,
        mask: Numbers | None = None,
        shaping: Numbers | None = None,
    ) -> Any:
        """The advantages, after which this step's rates enter the window.

        `rewards` is flat with one id a row in `groups`, or of shape (prompts, rollouts). A row whose `mask` is
        False gets 0 and counts in neither its group's rate nor its size. `shaping` has the shape of `rewards`, and
        is added to them after the rates and weights are settled: A = w (t - mean t), with t = r + shaping.
        """
        return self.advance(rewards, groups, mask=mask, shaping=shaping).advantages

    def preview(
        self,
        rewards: Numbers,
        groups: GroupIds | None = None,
        *,
        mask: Numbers | None = None,
        shaping: Numbers | None = None,
    ) -> Preview:
        """What `step` would do, leaving the window as it is."""
        return self._preview(gather(rewards, groups, mask, self._binarize, shaping, self._planned), rewards)

    def state_dict(self) -> Row:
        """The window, as plain JSON values with a version."""
        return {"version": len(MIGRATIONS) + 1, **self._identity(), "memory": self._reference.memory.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict` of the same rule and window."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if not isinstance(version, int) or not 1 <= version <= len(MIGRATIONS) + 1:
            raise UserError(f"estimator state has version {version!r}; this curverl reads up to {len(MIGRATIONS) + 1}")
        for migrate in MIGRATIONS[version - 1 :]:
            state = migrate(state)
        for key, ours in self._identity().items():
            if state.get(key) != ours:
                raise UserError(f"estimator state was saved with {key} {state.get(key)!r}, not {ours!r}")
        try:
            self._reference.memory.restore(state["memory"])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"estimator state is damaged ({describe(error)})") from error

    def _identity(self) -> Row:
        return {"rule": self.rule.name, "reference": self.rule.reference, "window": self.window}

    def advance(
        self,
        rewards: Numbers,
        groups: GroupIds | None = None,
        *,
        mask: Numbers | None = None,
        shaping: Numbers | None = None,
        shares: Floats | None = None,
    ) -> Preview:
        """As `step`, returning all that `preview` does. `shares` says how much each group counts in the window."""
        batch = gather(rewards, groups, mask, self._binarize, shaping, self._planned)
        preview, rates = self._preview(batch, rewards), batch.groups.inner_rates
        if shares is not None and len(rates):
            order, inner = rates.argsort(kind="stable"), (preview.rates > 0) & (preview.rates < 1)
            rates = rates[order][evenly_by_mass(shares[inner][order], len(rates))]
        self._reference.memory.push(rates)
        return preview

    def _preview(self, batch: Batch, rewards: Any) -> Preview:
        groups, weights = batch.groups, self._weights(batch.groups)
        centred = batch.centred
        if batch.shaping is not None:
            is_shaped = np.bincount(batch.group_of_row.ravel(), batch.shaping.ravel() != 0, len(weights)) > 0
            weights, centred = (
                weights + self._stand_in_weights(groups, is_shaped & ~groups.useful),
                centred + batch.shaping,
            )
        advantages: Any = weights[batch.group_of_row] * centred
        if self.rule.push and groups.useful.any():  # With no success in sight, the push would be noise alone.
            pushes = self.rule.push * (groups.rates == 0) / np.maximum(groups.sizes, 1)
            advantages -= pushes[batch.group_of_row] * batch.valid
        if self._planned:
            advantages *= (self._planned / np.maximum(groups.sizes, self._planned))[batch.group_of_row]
        if is_tensor(rewards):
            advantages = (rewards if rewards.is_floating_point() else rewards.float()).new_tensor(advantages)
        return Preview(batch.ids, groups.rates, groups.sizes, groups.useful, weights, advantages)

    @property
    def weighs_groups_apart(self) -> bool:
        """Whether, given N, a group's advantages in the next step depend on no other group of that step."""
        has_reference = self.rule.name == "curverl" and len(self._reference.memory.recall()[0]) > 0
        return self.rule.limit is not None or has_reference

    def weights_at(self, rates: Floats, rollouts: int) -> Floats:
        """The weights that right-or-wrong groups of this size and these pass rates would get now."""
        return self._weights(GroupStats.of_rates(rates, rollouts))

    def plan_rollouts(self, rollouts: int) -> None:
        """Groups begin at this size, N. One that has grown keeps the bins of N, and is scaled by N over its size."""
        self._planned = rollouts

    def check_rollouts(self, rollouts: int) -> None:
        """Refuse groups too small for the rule."""
        if rollouts < (needed := self.rule.min_rollouts):
            raise UserError(f"the rule {self.rule.name} needs at least {needed} rollouts a prompt, not {rollouts}")

    def _stand_in_weights(self, groups: GroupStats, flat: Bools) -> Floats:
        if self.rule.reference and not len(self._reference.memory.recall()[0]) and not len(groups.inner_rates):
            return flat.astype(np.float64)
        return self._weights(groups.with_stand_ins(flat))

    def _weights(self, groups: GroupStats) -> Floats:
        weights = np.zeros(len(groups.rates))
        if not groups.useful.any():
            return weights
        self.check_rollouts(groups.rollouts)
        try:
            with np.errstate(all="ignore"):
                weights[groups.useful] = self.rule.weigh(groups, self._reference)
        except Exception as error:
            raise UserError(f"the rule's function failed: {describe(error)}") from error
        if len(bad := np.flatnonzero(~np.isfinite(weights))):
            raise UserError(
                f"the rule gave the weight {weights[bad[0]]} at the pass rate {groups.rates[bad[0]]:g}; "
                "it must be finite between 0 and 1"
            )
        return weights
