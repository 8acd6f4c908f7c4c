"""Two evaluations of a run, problem by problem: what changed, and which problems were gained and lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from curverl import jsonl
from curverl.advantages.rewards import Floats
from curverl.evaluation.pairing import Pairing, UnlikeProblems, pair
from curverl.jsonl import Row
from curverl.report.sources import Scored, Trained
from curverl.stats.intervals import Figure, paired_mean
from curverl.stats.scores import Tally, has_partial_rewards, per_problem

_MOST_SHOWN = 10  # The most problems of each kind for a run. A page shows at most twice as many of each kind.


@dataclass(frozen=True)
class Paired:
    """The problems of a benchmark that both evaluations have, in one order."""

    benchmark: str
    before: list[Tally]
    after: list[Tally]

    def differences(self, score: str) -> Floats:
        return np.asarray(np.subtract(per_problem(score, self.after), per_problem(score, self.before)))


def by_benchmark(pairing: Pairing) -> list[Paired]:
    before, after = pairing.tallies
    return [Paired(name, before[name], after[name]) for name in after]


def paired(run: Trained) -> list[Paired]:
    """The run's first and last evaluations, benchmark by benchmark. It is empty unless they could be paired."""
    return by_benchmark(run.pairing) if run.pairing else []


def paired_between(run: Trained, first_step: int, last_step: int) -> list[Paired]:
    """The run's evaluations at two steps. It is empty unless both were made, in this order, and can be paired."""
    sides = [scored.side for step in (first_step, last_step) if (scored := run.evaluations.get(step)) and scored.side]
    if first_step >= last_step or len(sides) < 2:
        return []
    try:
        return by_benchmark(pair(sides))
    except UnlikeProblems:
        return []


def change(pairs: Sequence[Paired], score: str) -> Figure:
    """The score after less the score before, with its interval over problems."""
    return paired_mean([[benchmark.differences(score)] for benchmark in pairs])


@dataclass(frozen=True)
class Moved:
    """A problem on which the two evaluations differ."""

    benchmark: str
    before: Tally
    after: Tally
    samples: dict[str, Row] = field(default_factory=dict)  # one from "before" and one from "after"

    @property
    def gain(self) -> float:
        return self.after.mean_reward - self.before.mean_reward


@dataclass(frozen=True)
class Movement:
    """The problems that a run gained and lost.

    A problem is gained if only the last evaluation solved it or, with partial rewards, if its mean reward rose.
    """

    run: Trained
    by_mean_reward: bool
    problems: int
    counts: dict[str, int]  # the numbers "gained" and "lost"
    shown: dict[str, list[Moved]]  # the problems of each kind that moved most


def movements(runs: Sequence[Trained]) -> list[Movement]:
    """A movement for each run with two evaluations. The more runs there are, the fewer problems each shows."""
    evaluated = [run for run in runs if run.pairing]
    most_shown = min(_MOST_SHOWN, 2 * _MOST_SHOWN // max(len(evaluated), 1))
    return [_movement(run, most_shown) for run in evaluated]


def _movement(run: Trained, most_shown: int) -> Movement:
    problems = [
        Moved(pairs.benchmark, before, after)
        for pairs in paired(run)
        for before, after in zip(pairs.before, pairs.after, strict=True)
    ]
    by_mean_reward = has_partial_rewards(run.first_evaluation.tallies, run.last_evaluation.tallies)
    moved = [one for one in problems if by_mean_reward or bool(one.before.correct) != bool(one.after.correct)]
    moved.sort(key=lambda one: -abs(one.gain))
    kinds = {"gained": [one for one in moved if one.gain > 0], "lost": [one for one in moved if one.gain < 0]}
    shown = {kind: of_kind[:most_shown] for kind, of_kind in kinds.items()}
    listed = [*shown["gained"], *shown["lost"]]
    _find_samples(listed, "before", run.first_evaluation, by_mean_reward)
    _find_samples(listed, "after", run.last_evaluation, by_mean_reward)
    counts = {kind: len(of_kind) for kind, of_kind in kinds.items()}
    return Movement(run=run, by_mean_reward=by_mean_reward, problems=len(problems), counts=counts, shown=shown)


def _find_samples(
    moved: Sequence[Moved], side: Literal["before", "after"], scored: Scored, by_mean_reward: bool
) -> None:
    """Give each problem a sample of this side: its best one or, with partial rewards, the one nearest to the mean."""

    def wanted_reward(tally: Tally) -> float:
        if by_mean_reward:
            mean = tally.mean_reward
            return min(tally.rewards, key=lambda reward: abs(reward - mean))
        return float(tally.correct > 0)

    for benchmark, file in scored.folder.samples_file_by_benchmark().items():
        # Sides that have one benchmark each pair even if they name it differently.
        wanted = {one.before.problem_id: one for one in moved if one.benchmark == benchmark or len(scored.tallies) == 1}
        for _, row in jsonl.read(file, growing=True):
            if not wanted:
                break
            problem = wanted.get(str(row.get("problem_id"))) if row.get("benchmark") == benchmark else None
            if problem and math.isclose(row.get("reward") or 0, wanted_reward(getattr(problem, side)), abs_tol=1e-6):
                wanted.pop(problem.before.problem_id).samples[side] = row
