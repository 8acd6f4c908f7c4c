"""95% intervals over problems, and over problems and seeds."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit


class Figure(TypedDict):
    value: float
    low: float
    high: float


def mean_of_benchmarks(benchmarks: Sequence[ArrayLike]) -> Figure:
    """The mean of the benchmarks' means, from a score in [0, 1] for each problem.

    Each bound is a quantile of the Bayesian bootstrap with one more problem, which scores 0 for the lower bound
    and 1 for the upper. For scores of 0 and 1 that is Clopper and Pearson's interval, and unlike a plain
    bootstrap it keeps its width when every problem has the same score.
    """
    scores = [np.sort(np.asarray(benchmark, dtype=np.float64)) for benchmark in benchmarks]
    value, extra = float(np.mean([s.mean() for s in scores])), 1 / len(scores)
    if sum(map(len, scores)) == 1:
        return {"value": value, "low": 0.0, "high": 1.0}

    def bound(extreme: float, quantile: float) -> float:
        sizes = np.array([len(s) + extra for s in scores])
        means = np.array([s.sum() + extra * extreme for s in scores]) / sizes
        squares = np.array([s @ s + extra * extreme for s in scores]) / sizes
        mean, variance = means.mean(), ((squares - means**2) / (sizes + 1)).sum() / len(scores) ** 2
        if variance < 1e-15:
            return float(mean)
        total = mean * (1 - mean) / variance - 1  # the Beta distribution with these two moments
        return float(betaincinv(mean * total, (1 - mean) * total, quantile))

    return {"value": value, "low": min(bound(0, 0.025), value), "high": max(bound(1, 0.975), value)}


def paired_mean(benchmarks: Sequence[ArrayLike]) -> Figure:
    """The mean of differences in [-1, 1], given for each benchmark in the shape (seeds, problems).

    Seeds and problems are crossed random effects, with Satterthwaite's degrees of freedom. With one seed the
    interval is over problems alone.
    """
    tables = [np.asarray(benchmark, dtype=np.float64) for benchmark in benchmarks]
    value = float(np.mean([table.mean() for table in tables]))
    seeds, problems = len(tables[0]), sum(table.shape[1] for table in tables)
    if problems <= len(tables):
        return {"value": value, "low": -1.0, "high": 1.0}
    # Benchmarks count equally, whatever their size.
    centred = np.hstack([(table - table.mean()) * problems / (len(tables) * table.shape[1]) for table in tables])
    by_seed, by_problem = centred.mean(1, keepdims=True), centred.mean(0, keepdims=True)
    freedom = np.maximum([seeds - 1, problems - len(tables), (seeds - 1) * (problems - len(tables))], 1)
    sums = (problems * (by_seed**2).sum(), seeds * (by_problem**2).sum(), ((centred - by_seed - by_problem) ** 2).sum())
    of_seeds, of_problems, residual = np.array(sums) / freedom
    terms = np.array([max(of_seeds, residual), max(of_problems, residual), -residual])
    if terms.sum() < 1e-20:
        # No spread was seen, yet this share of problems could differ (Clopper and Pearson's bound at a count of 0).
        unseen = 1 - 0.025 ** (1 / problems)
        return {"value": value, "low": value - unseen * (1 + value), "high": value + unseen * (1 - value)}
    degrees = max(terms.sum() ** 2 / (terms**2 / freedom).sum(), 1)
    margin = float(stdtrit(degrees, 0.975) * np.sqrt(terms.sum() / (seeds * problems)))
    return {"value": value, "low": max(value - margin, -1.0), "high": min(value + margin, 1.0)}


def over_seeds(values: ArrayLike) -> Figure:
    """Student's interval, for a figure that each of several runs has one of."""
    sample = np.asarray(values, dtype=np.float64)
    value, margin = (
        float(sample.mean()),
        float(stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / len(sample) ** 0.5),
    )
    return {"value": value, "low": value - margin, "high": value + margin}
