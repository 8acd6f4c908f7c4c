"""A step's rewards, checked and gathered by group."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from curverl.errors import UserError

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]
Numbers = ArrayLike  # a tensor too, on any device
GroupIds = Iterable[Hashable]

ROUNDING = 1e-6  # Parts of a reward that add up to 1 may miss it by this much, in fp32 too.


@dataclass(frozen=True)
class GroupStats:
    """One entry a group. A masked row counts nowhere, so a group's size can be 0."""

    rates: Floats
    sizes: Ints
    stds: Floats
    useful: Bools  # its rewards differ, so it has a gradient
    observed: Floats | None = None  # the step's real rates, where `rates` holds stand-ins
    planned: int | None = None  # the size that groups began with, where those with no success then grew

    @property
    def rollouts(self) -> int:
        """N, the size of the largest group, before any grew."""
        largest = int(self.sizes.max(initial=0))
        return min(largest, self.planned or largest)

    @property
    def binned_rates(self) -> Floats:
        return binnable(self.rates, self.sizes, self.rollouts)

    @property
    def inner_rates(self) -> Floats:
        rates = binnable(self.rates if self.observed is None else self.observed, self.sizes, self.rollouts)
        return rates[(rates > 0) & (rates < 1)]

    def with_stand_ins(self, flat: Bools) -> "GroupStats":
        """To weigh the `flat` groups alone: one that is all wrong or all right as if one rollout were not."""
        sizes = np.maximum(self.sizes, 2)
        rates = np.where(flat, np.clip(self.rates, 1 / sizes, (sizes - 1) / sizes), self.rates)
        stds = np.sqrt(rates * (1 - rates) * sizes / (sizes - 1))
        return replace(self, rates=rates, stds=stds, useful=flat, observed=self.rates)

    @classmethod
    def of_rates(cls, rates: Floats, rollouts: int) -> "GroupStats":
        """Groups of right-or-wrong rewards that have these pass rates."""
        stds = np.sqrt(rates * (1 - rates) * rollouts / max(rollouts - 1, 1))
        return cls(rates, np.full(len(rates), rollouts), stds, (rates > 0) & (rates < 1))


@dataclass(frozen=True)
class Batch:
    ids: list[Hashable]
    groups: GroupStats
    group_of_row: Ints
    valid: Bools
    centred: Floats  # r - p, in the rewards' shape; 0 where masked or where the group has no gradient
    shaping: Floats | None = None  # s - mean s, likewise


def bins(rates: Floats, rollouts: int) -> Ints:
    """The published binning: N + 1 equal bins on [0, 1]."""
    return np.minimum((rates * (rollouts + 1)).astype(np.intp), rollouts)


def binnable(rates: Floats, sizes: Ints, rollouts: int) -> Floats:
    """A group that grew past N rollouts may have a rate between 0 and 1 / N. That counts as 1 / N, which has a bin."""
    return np.where((sizes > rollouts) & (rates > 0), np.maximum(rates, 1 / max(rollouts, 1)), rates)


def evenly_by_mass(masses: Floats, count: int, offset: float = 0.5) -> Ints:
    """Systematic sampling: `count` positions, each about as often as its share of the mass asks."""
    ends = masses.cumsum()
    places: Ints = np.searchsorted(ends, (np.arange(count) + offset) / count * ends[-1], side="right")
    return np.minimum(places, len(ends) - 1)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "device")


def gather(
    rewards: Numbers,
    groups: GroupIds | None,
    mask: Numbers | None,
    binarize: bool,
    shaping: Numbers | None = None,
    planned: int | None = None,
) -> Batch:
    """The arguments of `Estimator.step`, checked."""
    values = _numbers(rewards, "rewards")
    valid = np.ones(values.shape, bool) if mask is None else _mask(mask, values.shape)
    if groups is None:
        if values.ndim != 2:
            raise UserError("without groups, rewards must have the shape (prompts, rollouts)")
        ids: list[Hashable] = list(range(len(values)))
        index = np.repeat(np.arange(len(values)), values.shape[1])
    elif values.ndim != 1:
        raise UserError(f"with groups, rewards must be flat, not of shape {values.shape}")
    else:
        ids, index = _factorise(groups)
        if len(index) != len(values):
            raise UserError(f"{len(values)} rewards but {len(index)} group ids; give one id a row")
    kept, kept_index = _checked(values, valid, binarize), index[valid.ravel()]

    count = len(ids)
    sizes = np.bincount(kept_index, minlength=count)

    def centre(kept: Floats) -> tuple[Floats, Bools, Floats]:
        """Each group's mean, whether its values differ, and each row's distance from that mean."""
        means = np.bincount(kept_index, kept, count) / np.maximum(sizes, 1)
        # Compared with one of its members, since the mean of equal values can be off by a rounding.
        member, centred = np.zeros(count), np.zeros(values.shape)
        member[kept_index] = kept
        differs = np.bincount(kept_index, kept != member[kept_index], count) > 0
        centred[valid] = (kept - means[kept_index]) * differs[kept_index]
        return means, differs, centred

    rates, useful, centred = centre(kept)
    stds = np.sqrt(np.bincount(index, centred.ravel() ** 2, count) / np.maximum(sizes - 1, 1))
    shaped = None if shaping is None else centre(_shaping(shaping, valid))[2]
    stats = GroupStats(rates, sizes, stds, useful, planned=planned)
    return Batch(ids, stats, index.reshape(values.shape), valid, centred, shaped)


def _shaping(shaping: Numbers, valid: Bools) -> Floats:
    values = _numbers(shaping, "shaping")
    if values.shape != valid.shape or not np.isfinite(values[valid]).all():
        raise UserError(f"shaping must hold a finite number for each reward, in the shape {valid.shape}")
    return values[valid]


def _numbers(values: Any, name: str) -> Floats:
    try:
        return np.asarray(values.detach().cpu().double() if is_tensor(values) else values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name} must be numbers in rows of equal length; for unequal groups, pass flat rows and group ids"
        ) from error


def _mask(mask: Numbers, shape: tuple[int, ...]) -> Bools:
    values = _numbers(mask, "mask")
    if values.shape != shape or not ((values == 0) | (values == 1)).all():
        raise UserError(f"mask must hold True or False for each reward, in the shape {shape}")
    return values.astype(bool)


def _checked(values: Floats, valid: Bools, binarize: bool) -> Floats:
    bad = valid & ~(np.isfinite(values) if binarize else (values >= -ROUNDING) & (values <= 1 + ROUNDING))
    if bad.any():
        row = int(np.flatnonzero(bad)[0])
        value = values.ravel()[row]
        fix = (
            "rescale them, and give what is not correctness as shaping. Only if every reward above 0 is a right "
            "answer, set binarize=True: beside a format reward, that would let wrong answers pass"
        )
        raise UserError(
            f"the reward in row {row} is {value:g}, but rewards must lie in [0, 1]; "
            + (fix if np.isfinite(value) else "mask the rows that have none")
        )
    kept = values[valid]
    return (kept > 0).astype(np.float64) if binarize else np.where(kept >= 1 - ROUNDING, 1, np.maximum(kept, 0))


def _factorise(groups: GroupIds) -> tuple[list[Hashable], Ints]:
    """The distinct ids in order of first appearance, and each row's position among them."""
    positions: dict[Hashable, int] = {}
    try:
        labels: list[Any] = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        if labels and is_tensor(labels[0]):  # Tensors hash by identity.
            labels = [label.item() for label in labels]
        index = [positions.setdefault(label, len(positions)) for label in labels]
    except TypeError as error:
        raise UserError("groups must be a flat sequence with one hashable id a row") from error
    if any(label != label for label in positions):
        raise UserError("a group id is NaN; give every row the id of its prompt")
    return list(positions), np.array(index, dtype=np.intp)
