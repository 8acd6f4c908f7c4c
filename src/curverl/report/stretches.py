"""Stretches of a run's metrics, and the tests that tell a share or a trend from noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from curverl.advantages.rewards import Floats
from curverl.jsonl import Row

CHANCE = 0.005  # with which noise alone passes for a change
_ENOUGH_GROUPS = 32


def bounds(share: float, count: float) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval for a share of `count` independent cases."""
    hits = count * share
    low = float(betaincinv(hits, count - hits + 1, 0.025)) if hits > 0 else 0.0
    return low, float(betaincinv(hits + 1, count - hits, 0.975)) if hits < count else 1.0


@dataclass(frozen=True)
class Stretch:
    """Steps that follow one another. A metric that a row lacks, as an earlier release's may, is NaN."""

    rows: Sequence[Row]

    def __str__(self) -> str:
        first, last = self.rows[0]["step"], self.rows[-1]["step"]
        return f"step {first}" if first == last else f"steps {first} to {last}"

    def values(self, key: str) -> Floats:
        return np.array([own if isinstance(own := row.get(key), int | float) else np.nan for row in self.rows], float)

    def groups(self, key: str = "step") -> Floats:
        """Of each step that has the metric. A group's responses are alike, so groups are the independent cases."""
        return np.where(np.isfinite(self.values(key)), [sum(row["pass_rate_histogram"]) or 1 for row in self.rows], 0.0)

    def mean(self, key: str) -> float:
        groups = self.groups(key)
        return float(np.nan_to_num(self.values(key)) @ groups / groups.sum()) if groups.any() else np.nan

    def total(self, key: str) -> int:
        return int(np.nansum(self.values(key)))

    def exceeds(self, key: str, limit: float) -> bool:
        """Whether a share's whole interval lies above the limit."""
        return bounds(self.mean(key), self.groups(key).sum())[0] > limit

    def rises(self, key: str, sign: float = 1, chance: float = CHANCE) -> bool:
        """Whether Kendall's test finds that the metric, times `sign`, rises with the step."""
        from scipy.stats import kendalltau  # Slow to import, and a healthy run seldom gets here.

        values = sign * self.values(key)
        values = values[np.isfinite(values)]
        if len(set(values)) < 2 or len(values) < 3:
            return False
        return bool(kendalltau(np.arange(len(values)), values, alternative="greater").pvalue < chance)

    def opening(self, groups: int) -> "Stretch":
        """The fewest first steps that hold this many groups, or all."""
        return Stretch(self.rows[: int(np.searchsorted(self.groups().cumsum(), groups)) + 1])

    @property
    def first_third(self) -> "Stretch":
        return Stretch(self.rows[: -(-len(self.rows) // 3)])

    @property
    def last_third(self) -> "Stretch":
        return Stretch(self.rows[-len(self.first_third.rows) :])

    @property
    def recent(self) -> "Stretch":
        """The last third, and in a small run as many earlier steps as a share needs."""
        enough = Stretch(self.rows[::-1]).opening(_ENOUGH_GROUPS)
        return Stretch(self.rows[-max(len(enough.rows), len(self.last_third.rows)) :])
