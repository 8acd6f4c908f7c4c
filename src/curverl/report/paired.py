"""A run's first and last evaluations, problem by problem: what changed, and which problems were gained and lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from curverl import jsonl
from curverl.advantages.rewards import Floats
from curverl.jsonl import Row
from curverl.report.sources import Scored, Trained
from curverl.stats.intervals import Figure, paired_mean
from curverl.stats.scores import Tally, per_problem

_MOST_SHOWN = 10  # of each kind for a run, and twice that on a page


@dataclass(frozen=True)
class Paired:
    """The problems of a benchmark that both evaluations have, in one order."""

    benchmark: str
    before: list[Tally]
    after: list[Tally]

    def differences(self, figure: str) -> Floats:
        return np.asarray(np.subtract(per_problem(figure, self.after), per_problem(figure, self.before)))


def paired(run: Trained) -> list[Paired]:
    """Empty unless the run has two finished evaluations."""
    if len(run.evaluations) < 2:
        return []
    pairs = []
    for name, tallies in run.evaluations[0][1].tallies.items():
        later = {tally.problem_id: tally for tally in run.evaluations[-1][1].tallies.get(name, ())}
        if shared := [tally for tally in tallies if tally.problem_id in later]:
            pairs.append(Paired(name, shared, [later[tally.problem_id] for tally in shared]))
    return pairs


def change(pairs: Sequence[Paired], figure: str) -> Figure | None:
    """After less before, with its interval over problems."""
    return paired_mean([[own.differences(figure)] for own in pairs]) if pairs else None


@dataclass(frozen=True)
class Moved:
    """A problem that one evaluation solved and the other never did."""

    benchmark: str
    before: Tally
    after: Tally
    samples: dict[str, Row] = field(default_factory=dict)  # one from "before" and one from "after"

    @property
    def gain(self) -> float:
        return self.after.correct / self.after.samples - self.before.correct / self.before.samples


@dataclass(frozen=True)
class Movement:
    run: Trained
    problems: int
    counts: dict[str, int]  # of "gained" and of "lost"
    shown: dict[str, list[Moved]]  # those that moved most


def movements(runs: Sequence[Trained]) -> list[Movement]:
    """For each run with two evaluations. The more runs, the fewer problems each shows."""
    evaluated = [(run, pairs) for run in runs if (pairs := paired(run))]
    most, found = min(_MOST_SHOWN, 2 * _MOST_SHOWN // max(len(evaluated), 1)), []
    for run, pairs in evaluated:
        every = [Moved(own.benchmark, *two) for own in pairs for two in zip(own.before, own.after, strict=True)]
        moved = sorted(
            (m for m in every if bool(m.before.correct) != bool(m.after.correct)), key=lambda m: -abs(m.gain)
        )
        kinds = {"gained": [m for m in moved if m.gain > 0], "lost": [m for m in moved if m.gain < 0]}
        shown = {kind: own[:most] for kind, own in kinds.items()}
        for side, (_, scored) in ("before", run.evaluations[0]), ("after", run.evaluations[-1]):
            _find_samples([*shown["gained"], *shown["lost"]], side, scored)
        found.append(Movement(run, len(every), {kind: len(own) for kind, own in kinds.items()}, shown))
    return found


def _find_samples(moved: Sequence[Moved], side: str, scored: Scored) -> None:
    """A right sample where this side solved the problem, and otherwise a wrong one."""
    wanted = {(m.benchmark, m.before.problem_id, getattr(m, side).correct > 0): m for m in moved}
    for benchmark, file in scored.folder.samples_homes(scored.tallies).items():
        left = {key: own for key, own in wanted.items() if key[0] == benchmark}
        for _, row in jsonl.read(file, growing=True) if left and file.exists() else ():
            if own := left.pop((benchmark, str(row.get("problem_id")), row.get("reward") == 1), None):
                own.samples[side] = row
            if not left:
                break
