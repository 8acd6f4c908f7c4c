"""Each reference's error against a known distribution, and how far it is from calibration invariance."""

import numpy as np
from scipy.stats import beta

from curverl import Estimator

ROLLOUTS, HALF_BIN, TRIALS = 8, 1 / 18, 100
REFERENCES = ("histogram", "kde", "streaming")
HARD, EASY = beta(1.5, 4), beta(4, 1.5)


def feed(estimator, rates):
    """Two rewards around each rate, so that its group is useful and its mean is the rate."""
    spread = np.minimum(rates, 1 - rates)[:, None] * np.resize([0.5, -0.5], ROLLOUTS)
    return estimator.advance(rates[:, None] + spread).weights


def error(reference, prompts, after_jump, random):
    """The mean absolute error of the weight, over the rates that the distribution then gives."""
    estimator, truth = Estimator(reference=reference), EASY if after_jump else HARD
    for source in [HARD] * 30 + [EASY] * after_jump:
        feed(estimator, random.beta(*source.args, prompts))
    rates = random.beta(*truth.args, 500)
    exact = 1 - truth.cdf(rates - HALF_BIN) / truth.cdf(rates + HALF_BIN)
    return np.abs(estimator.weights_at(rates, ROLLOUTS) - exact).mean()


def deviation(rule, rollouts, random, **options):
    """The total variation between the prompt distributions w(p) and w(G(p)) G'(p). Invariance makes it 0."""
    rates = random.beta(2, 2, 50_000)
    moved, slope = np.expm1(2 * rates) / np.expm1(2), 2 * np.exp(2 * rates) / np.expm1(2)
    before, after = (Estimator(rule, **options).weights_at(p, rollouts) for p in (rates, moved))
    return np.abs(before / before.sum() - after * slope / (after * slope).sum()).sum() / 2


if __name__ == "__main__":
    random = np.random.default_rng(0)
    print("| prompts a step | when |", " | ".join(REFERENCES), "|\n|---|---|---|---|---|")
    for prompts in 8, 32, 256:
        for after_jump, when in (0, "steady"), (3, "3 steps after a jump"):
            errors = [
                np.mean([error(reference, prompts, after_jump, random) for _ in range(TRIALS)])
                for reference in REFERENCES
            ]
            print(f"| {prompts} | {when} |", " | ".join(f"{value:.3f}" for value in errors), "|")
    print("\n| rollouts |", " | ".join(REFERENCES), "| GRPO | MaxRL |\n|---|---|---|---|---|---|")
    for rollouts in 8, 64, 256:
        values = [deviation("curverl", rollouts, random, reference=reference) for reference in REFERENCES]
        values += [deviation(rule, rollouts, random) for rule in ("grpo", "maxrl")]
        print(f"| {rollouts} |", " | ".join(f"{value:.3f}" for value in values), "|")
