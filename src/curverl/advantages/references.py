"""Reference distributions of pass rates: the F in f / F."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from curverl.advantages.memory import CELLS, Fading, Memory, Window, cell_masses
from curverl.advantages.rewards import Floats, GroupStats, bins

# (observed rates, their masses, rates to look up, N) -> F at the lower and upper edge of each one's bin
Fit = Callable[[Floats, Floats, Floats, int], tuple[Floats, Floats]]


def histogram(observed: Floats, masses: Floats, rates: Floats, rollouts: int) -> tuple[Floats, Floats]:
    counts = np.bincount(bins(observed, rollouts), masses, rollouts + 1)
    edges = np.concatenate([[0], counts.cumsum()]) / max(counts.sum(), 1)
    return edges[bins(rates, rollouts)], edges[bins(rates, rollouts) + 1]


def smooth(observed: Floats, masses: Floats, rates: Floats, rollouts: int) -> tuple[Floats, Floats]:
    """A Gaussian kernel reflected at 0 and 1, plus one observation spread evenly, so that no bin is empty."""
    from scipy.ndimage import gaussian_filter1d

    half_bin = 1 / (2 * (rollouts + 1))
    cells, grid = cell_masses(observed, masses), np.linspace(0, 1, CELLS + 1)
    count = max(cells.sum(), 1e-300)
    spread = np.sqrt(cells @ (grid[:-1] - cells @ grid[:-1] / count) ** 2 / count)
    # Silverman's rule. Rates lie 1 / N apart, so a much narrower kernel would only add ripples.
    bandwidth = max(0.9 * spread * max(count, 1) ** -0.2, half_bin / 2)
    density = gaussian_filter1d(cells, bandwidth * CELLS, mode="reflect") + 1 / CELLS
    cdf = np.concatenate([[0], density.cumsum()])
    cdf /= cdf[-1]
    return np.interp(rates - half_bin, grid, cdf), np.interp(rates + half_bin, grid, cdf)


@dataclass(frozen=True)
class Reference:
    fit: Fit
    memory: Memory

    def edges(self, groups: GroupStats, rates: Floats) -> tuple[Floats, Floats]:
        """From the steps before this one or, if they left nothing, from this step's own rates."""
        observed, masses = self.memory.recall()
        if not len(observed):
            observed, masses = groups.inner_rates, np.ones(len(groups.inner_rates))
        return self.fit(observed, masses, rates, groups.rollouts)


REFERENCES: dict[str, Callable[[int], Reference]] = {
    "histogram": lambda window: Reference(histogram, Window(window)),
    "kde": lambda window: Reference(smooth, Window(window)),
    "streaming": lambda window: Reference(smooth, Fading(window)),
}
