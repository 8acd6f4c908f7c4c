"""The paired difference of two evaluations of the same problems."""

from collections.abc import Sequence

import numpy as np

from curverl.jsonl import Row
from curverl.stats.intervals import paired_mean
from curverl.stats.scores import SPECTRUM, Benchmarks, fewest_samples, figure_names, per_problem


def have_equal_samples(before: Benchmarks, after: Benchmarks) -> bool:
    """Whether each problem was sampled as often on both sides."""
    return all(old.samples == new.samples for name in after for old, new in zip(before[name], after[name], strict=True))


def differences(before: Benchmarks, after: Benchmarks, ks: Sequence[int] = (), majority: Sequence[int] = ()) -> Row:
    """`after` less `before`, in the shape of `eval.json`. Both list the same problems in the same order."""
    figures = figure_names(min(fewest_samples(before), fewest_samples(after)), ks, majority)
    if not have_equal_samples(before, after):  # More samples alone leave fewer problems never solved.
        figures = [figure for figure in figures if figure not in SPECTRUM]
    gains = {
        (name, figure): np.subtract(per_problem(figure, after[name]), per_problem(figure, before[name]))
        for name in after
        for figure in figures
    }

    def mean_over(names: Sequence[str]) -> Row:
        return {figure: paired_mean([gains[name, figure][None] for name in names]) for figure in figures}

    names = sorted(after)
    return mean_over(names) | ({"benchmarks": {name: mean_over([name]) for name in names}} if len(names) > 1 else {})
