"""What a reference remembers of earlier steps' pass rates."""

from collections import deque
from typing import Any, Protocol

import numpy as np

from curverl.advantages.rewards import Floats

CELLS = 512


def cell_masses(rates: Floats, masses: Floats) -> Floats:
    cells = np.minimum((rates * CELLS).astype(np.intp), CELLS - 1)
    return np.bincount(cells, masses, CELLS).astype(np.float64)


class Memory(Protocol):
    def push(self, rates: Floats) -> None: ...

    def recall(self) -> tuple[Floats, Floats]:
        """Rates, and the number of observations that each is worth."""
        ...

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None:
        """Raises `TypeError` or `ValueError` on damaged state, and then changes nothing."""
        ...


class Window:
    """The rates of the last `steps` steps. A step with none still ages it."""

    def __init__(self, steps: int) -> None:
        self._steps: deque[Floats] = deque(maxlen=steps)

    def push(self, rates: Floats) -> None:
        self._steps.append(rates)

    def recall(self) -> tuple[Floats, Floats]:
        rates = np.concatenate([np.empty(0), *self._steps])
        return rates, np.ones(len(rates))

    def state(self) -> list[list[float]]:
        return [rates.tolist() for rates in self._steps]

    def restore(self, state: Any) -> None:
        steps = [np.array(rates, dtype=np.float64) for rates in state]
        if not all(rates.ndim == 1 and ((rates > 0) & (rates < 1)).all() for rates in steps):
            raise ValueError("the window must hold lists of rates between 0 and 1")
        self._steps = deque(steps, self._steps.maxlen)


class Fading:
    """Counts on a fixed grid that decay each step, with the mean age and the variance of a window of `steps`."""

    def __init__(self, steps: int) -> None:
        self._decay = max(steps - 1, 0) / (steps + 1)
        self._gain = float(steps > 0)
        self._masses = np.zeros(CELLS)

    def push(self, rates: Floats) -> None:
        self._masses = self._decay * self._masses + cell_masses(rates, np.full(len(rates), self._gain))

    def recall(self) -> tuple[Floats, Floats]:
        # Weights d^t sum to 1 / (1 - d), and are worth (1 + d) / (1 - d) equal ones.
        cells = np.flatnonzero(self._masses)
        return (cells + 0.5) / CELLS, self._masses[cells] * (1 + self._decay)

    def state(self) -> list[float]:
        return [float(mass) for mass in self._masses]

    def restore(self, state: Any) -> None:
        masses = np.array(state, dtype=np.float64)
        if masses.shape != (CELLS,) or not (np.isfinite(masses) & (masses >= 0)).all():
            raise ValueError(f"expected {CELLS} counts")
        self._masses = masses
