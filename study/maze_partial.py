"""Partial credit on the mazes: a wrong walk scores the share of the way that it covers."""

from dataclasses import replace

from study import maze
from study.protocol import RULES

_LOWEST_RATE = 2.5e-4  # GRPO chooses it here, and CurveRL chose it in the rung `maze`.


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
        # This variant differs from GRPO and from the right-or-wrong reward in the method alone, and not in the rate.
        "CurveRL by levels, at the lowest rate": _by("CurveRL", "levels") | {"lr": _LOWEST_RATE},
        "CurveRL, right or wrong": RULES["CurveRL"] | {"lr": _LOWEST_RATE},
    },
    rates=(_LOWEST_RATE, 5e-4, 1e-3),
    run=run,
    trials={},
    baselines=("GRPO", "MaxRL by the mean", "CurveRL by the mean", "CurveRL, right or wrong"),
)
