"""Where curverl-plus's push gets its effect: the bandit again, without Adam's scaling of each weight."""

from functools import partial

import numpy as np

from study import bandit
from study.protocol import RULES, Rung, plus


def normalised_sgd():
    return lambda gradient, _: gradient / max(np.sqrt(np.mean(gradient**2)), 1e-12)


_VARIANTS = {"CurveRL": RULES["CurveRL"]} | plus(0, 2)
RUNG = Rung(
    _VARIANTS,
    (0.01, 0.02, 0.04, 0.08),
    range(100, 102),
    range(8),
    300,
    bandit.nothing,
    partial(bandit.run, optimiser=normalised_sgd),
)
