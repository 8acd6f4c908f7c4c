"""Draws the figures of method.md, beside this file."""

from pathlib import Path

import numpy as np

from curverl import Estimator, theory
from curverl.report.canvas import colour, draw

P = np.linspace(0.02, 0.98, 97)
RULES = {"MaxRL": ("maxrl", {}), "GRPO": ("grpo", {}), "REINFORCE": ("reinforce", {}), "pass@4": ("passk", {"k": 4})}


def of_each_rule(function, axes):
    for number, (label, (rule, options)) in enumerate(RULES.items()):
        axes.plot(P, function(rule, P, **options), color=colour(number), label=label)


def weights(axes):
    of_each_rule(theory.weight, axes)
    axes.set(ylabel="weight w(p)", ylim=(0, 10))


def priors(axes):
    of_each_rule(theory.implied_prior, axes)
    axes.set(ylabel="implied prior F(p)")


def adaptation(axes):
    random, passes = np.random.default_rng(0), np.arange(1, 16)
    for number, (label, shape) in enumerate({"mostly hard": (1, 5), "mostly easy": (6, 2)}.items()):
        estimator = Estimator("curverl")
        estimator.step(random.random((200_000, 16)) < random.beta(*shape, (200_000, 1)))
        axes.plot(
            passes / 16,
            estimator.preview(np.arange(16) < passes[:, None]).weights,
            "o-",
            markersize=3,
            color=colour(number),
            label=label,
        )
    axes.plot(passes / 16, 1 / passes, "--", color="grey", label="MaxRL, scaled")
    axes.set(ylabel="weight at 16 rollouts")


def effective(axes):
    for number, rollouts in enumerate([4, 8, 16]):
        axes.plot(P, theory.effective_weight("maxrl", P, rollouts), color=colour(number), label=f"N = {rollouts}")
    axes.plot(P, 1 / P, "--", color="grey", label="1 / p")
    axes.set(ylabel="effective weight", ylim=(0, 16))


if __name__ == "__main__":
    for plot in weights, priors, adaptation, effective:
        chart = draw(plot.__name__, "", "", lambda axes, plot=plot: (plot(axes), axes.set_xlabel("pass rate p")), 2.6)
        Path(__file__).with_name(f"{chart.name}.svg").write_text(chart.svg)
