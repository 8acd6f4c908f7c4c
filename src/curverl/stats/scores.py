"""Every figure of an evaluation, from each problem's counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from curverl.errors import UserError, excerpt
from curverl.jsonl import Row
from curverl.stats.intervals import Figure, mean_of_benchmarks
from curverl.stats.majority import majority_at_k
from curverl.stats.passk import mixed_at_k, pass_at_k


@dataclass(frozen=True)
class Tally:
    """One problem's samples."""

    problem_id: str
    samples: int
    correct: int
    candidates: list[tuple[int, float]]  # the votes of each distinct answer, and the share of them that is right


Benchmarks = Mapping[str, Sequence[Tally]]

SPECTRUM: dict[str, Callable[[Tally], bool]] = {
    "never_solved": lambda t: t.correct == 0,
    "solved_at_most_half": lambda t: 0 < 2 * t.correct <= t.samples,
    "solved_over_half": lambda t: t.samples < 2 * t.correct < 2 * t.samples,
    "always_solved": lambda t: t.correct == t.samples,
}


def per_problem(figure: str, tallies: Sequence[Tally]) -> list[float]:
    """`figure` is pass@K, majority@K or a part of the spectrum."""
    if figure in SPECTRUM:
        return [float(SPECTRUM[figure](tally)) for tally in tallies]
    kind, _, size = figure.partition("@")
    k, fewest = int(size), min(tallies, key=lambda tally: tally.samples)
    if k > fewest.samples:
        raise UserError(
            f"{figure} needs {k} samples of every problem, but problem {excerpt(fewest.problem_id)} has "
            f"{fewest.samples}; lower {'--k' if kind == 'pass' else '--majority'} or draw more"
        )
    if kind == "pass":
        return [pass_at_k(tally.samples, tally.correct, k) for tally in tallies]
    return [majority_at_k(t.candidates, t.samples - sum(votes for votes, _ in t.candidates), k) for t in tallies]


def fewest_samples(benchmarks: Benchmarks) -> int:
    """The largest k that every problem has samples for."""
    return min(tally.samples for tallies in benchmarks.values() for tally in tallies)


def doublings(n: int) -> list[int]:
    """1, 2, 4, ... and n."""
    return sorted({1 << power for power in range(n.bit_length())} | {n})


def figure_names(n: int, ks: Sequence[int] = (), majority: Sequence[int] = ()) -> list[str]:
    """The figures to give where each problem has n samples or more."""
    passes = [f"pass@{k}" for k in sorted({1, *ks} if ks else doublings(n))]
    return [*passes, *(f"majority@{k}" for k in sorted({n, *majority})), *SPECTRUM]


def useful_groups(benchmarks: Sequence[Sequence[Tally]], rollouts: int) -> Figure:
    """The share of groups of this size that would hold both a right and a wrong response."""
    return mean_of_benchmarks([[mixed_at_k(t.samples, t.correct, rollouts) for t in own] for own in benchmarks])


def summarise(benchmarks: Benchmarks, ks: Sequence[int] = (), majority: Sequence[int] = ()) -> Row:
    """What `eval.json` holds."""
    figures = figure_names(fewest_samples(benchmarks), ks, majority)
    values = {
        name: {figure: per_problem(figure, tallies) for figure in figures} for name, tallies in benchmarks.items()
    }

    def mean_over(names: Sequence[str]) -> Row:
        return {figure: mean_of_benchmarks([values[name][figure] for name in names]) for figure in figures}

    names = sorted(benchmarks)
    return mean_over(names) | ({"benchmarks": {name: mean_over([name]) for name in names}} if len(names) > 1 else {})
