"""The findings that come from a run's evaluations: which part of the run lowered its scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from curverl.report.finding import Finding
from curverl.report.paired import change, paired_between
from curverl.report.sources import Trained
from curverl.report.steps import SIGNIFICANCE, StepRange
from curverl.report.tables import MainScores, percent, spoken
from curverl.stats.intervals import Figure


class _Fall(NamedTuple):
    """A fall of the best of k tries between two evaluations, in words."""

    claim: str
    evidence: str


def narrowing_warm_start(run: Trained, steps: StepRange) -> Iterator[Finding]:
    """The model does worse at its best of k tries after the warm start than before it."""
    if fall := _fall_between(run, 0, run.warm_start_steps):
        yield Finding(
            name="narrowing-warm-start",
            claim=f"In the warm start, {fall.claim}",
            evidence=fall.evidence,
            advice="Lower --warm-start-lr or --warm-start-steps. A model that already has successes may need no "
            "--warm-start.",
        )


def narrowing(run: Trained, steps: StepRange) -> Iterator[Finding]:
    """The model does worse at its best of k tries than it did when RL began."""
    if not run.evaluations:
        return
    start_of_rl = run.warm_start_steps if run.warm_start_steps in run.evaluations else min(run.evaluations)
    if fall := _fall_between(run, start_of_rl, max(run.evaluations)):
        yield Finding(
            name="narrowing",
            claim=fall.claim,
            evidence=fall.evidence,
            advice="The model is giving up problems that it could sometimes solve. Lower --lr or --steps, or add --kl.",
        )


def _fall_between(run: Trained, first_step: int, last_step: int) -> _Fall | None:
    pairs = paired_between(run, first_step, last_step)
    if not pairs:
        return None
    scores = MainScores.of([run.evaluations[first_step], run.evaluations[last_step]])
    if scores.k == 1:
        return None
    single = change(pairs, scores.single)
    best_of_k = change(pairs, scores.best_of_k)
    moves = np.concatenate([benchmark.differences(scores.best_of_k) for benchmark in pairs])
    # The sign test is stricter than the interval, and keeps false findings rare.
    has_fallen = best_of_k["high"] < 0 and bdtr((moves > 0).sum(), (moves != 0).sum(), 0.5) < SIGNIFICANCE
    if not has_fallen:
        return None
    while_rising = f" while {spoken(scores.single)} rose" if single["low"] > 0 else ""
    return _Fall(
        claim=f"{scores.best_of_k} fell{while_rising}",
        evidence=f"From step {first_step} to step {last_step}, {scores.best_of_k} changed by {_points(best_of_k)} and "
        f"{spoken(scores.single)} by {_points(single)}, on {len(moves):,} problems.",
    )


def _points(difference: Figure) -> str:
    return f"{100 * difference['value']:+.1f} points ({percent(difference['low'])} to {percent(difference['high'])})"
