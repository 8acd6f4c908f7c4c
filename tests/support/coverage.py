"""How often the 95% intervals hold the truth, by simulation at 30 problems of 64 samples."""

import numpy as np
from scipy.special import betaln

from curverl import pass_at_k
from curverl.stats.intervals import mean_of_benchmarks, paired_mean

# The Beta distribution that problems' pass rates are drawn from.
SHAPES = {
    "near 0": (0.05, 2),
    "rare but easy": (0.02, 0.4),
    "two peaks": (0.3, 0.3),
    "even": (1, 1),
    "alike": (20, 20),
    "near 1": (2, 0.05),
}


def coverage(shape, k, trials, benchmarks=1):
    """The share of intervals that hold the population's pass@k, and their mean width."""
    (a, b), random = SHAPES[shape], np.random.default_rng(0)
    truth, scores = (1 - np.exp(betaln(a, b + k) - betaln(a, b)), np.array([pass_at_k(64, c, k) for c in range(65)]))
    figures = [
        mean_of_benchmarks(scores[random.binomial(64, random.beta(a, b, (benchmarks, 30)))]) for _ in range(trials)
    ]
    return np.mean([f["low"] <= truth <= f["high"] for f in figures]), np.mean([f["high"] - f["low"] for f in figures])


def paired_coverage(seeds, seed_noise, trials):
    """For two rules that differ by problem and by seed, but not on average."""
    random, held = np.random.default_rng(0), 0
    for _ in range(trials):
        table = (
            random.normal(0, seed_noise, (seeds, 1)) + random.normal(0, 0.1, 30) + random.normal(0, 0.1, (seeds, 30))
        )
        figure = paired_mean([table])
        held += figure["low"] <= 0 <= figure["high"]
    return held / trials
