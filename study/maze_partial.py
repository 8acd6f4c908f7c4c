"""Partial credit on the mazes: a wrong walk scores the share of the way that it covers."""

from dataclasses import replace

from study import maze
from study.protocol import RULES


def run(folder, scratch, settings, split):
    """Every variant is evaluated with partial credit. That adds the mean reward, and leaves pass@k as it is."""
    return maze.run(folder, scratch, settings, split, partial_credit=True)


def _by(rule, partial):
    return RULES[rule] | {"partial_credit": True, "rule_options": {"partial": partial}}


RUNG = replace(
    maze.RUNG,
    variants={
        "GRPO": _by("GRPO", "mean"),
        "MaxRL by the mean": _by("MaxRL", "mean"),
        "MaxRL by levels": _by("MaxRL", "levels"),
        "CurveRL by the mean": _by("CurveRL", "mean"),
        "CurveRL by levels": _by("CurveRL", "levels"),
        # GRPO and the right-or-wrong reward train at this rate, so this variant differs from them in the method alone.
        "CurveRL by levels, at the lowest rate": _by("CurveRL", "levels") | {"lr": 2.5e-4},
        "CurveRL, right or wrong": RULES["CurveRL"] | {"lr": 2.5e-4},  # the rate that the `maze` rung chose
    },
    rates=(2.5e-4, 5e-4, 1e-3),
    run=run,
    trials={},
    baselines=("GRPO", "MaxRL by the mean", "CurveRL by the mean", "CurveRL, right or wrong"),
)
