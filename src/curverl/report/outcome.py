"""What a run achieved, in sentences. The findings open with these."""

from collections.abc import Iterator, Sequence

import numpy as np

from curverl.errors import excerpt
from curverl.jsonl import Row
from curverl.report.paired import Paired, change, paired, paired_between
from curverl.report.sources import Trained
from curverl.report.steps import StepRange
from curverl.report.tables import MainScores, percent, spoken
from curverl.settings import flag
from curverl.stats.scores import Tally, per_problem


def result(run: Trained) -> list[str]:
    """What the run gained. The first sentence is the main one, and a run that has done nothing yet has none."""
    return list(_evaluated(run) if run.pairing else _from_metrics(run))


def outcome(run: Trained) -> list[str]:
    """The run's result, and then its best model, its early end and its changes of settings."""
    sentences = result(run)
    if run.best:
        best = run.best
        sentences.append(
            f"The model in best/ is that of step {best['step']}, with {spoken(best['score'])} at "
            f"{percent(best['value'])}%. That score chose the model and so flatters it: evaluate it on other problems."
        )
    if run.ended_early:
        sentences.append(f"The run ended early, at step {run.ended_early['step']}: {run.ended_early['reason']}.")
    return sentences + [_changed(row) for row in run.changes]


def _changed(row: Row) -> str:
    def shown(value: object) -> str:
        if value is None:
            return "unset"
        return str(value) if isinstance(value, int | float) else excerpt(value)

    clauses = [f"{flag(key)} from {shown(ends['from'])} to {shown(ends['to'])}" for key, ends in row["changes"].items()]
    return f"At step {row['step']}, the settings changed: {'; '.join(clauses)}."


def _evaluated(run: Trained) -> Iterator[str]:
    """How the scores changed from the first evaluation to the last, and how much of that the warm start bought."""
    main = MainScores.of([run.first_evaluation, run.last_evaluation])
    pairs = paired(run)
    problems = sum(len(benchmark.after) for benchmark in pairs)
    steps = f"between steps {min(run.evaluations)} and {max(run.evaluations)}"
    yield f"On {problems:,} evaluation problems {steps}, {_movement(pairs, main.single)}."
    others = main.names[1:]
    if main.are_partial:
        others.append("pass@1")
    for score in others:
        yield f"{_movement(pairs, score)}."
    yield from _shares_of_the_gain(run, main)


def _shares_of_the_gain(run: Trained, main: MainScores) -> Iterator[str]:
    warm_start = paired_between(run, min(run.evaluations), run.warm_start_steps)
    rest = paired_between(run, run.warm_start_steps, max(run.evaluations))
    if not (warm_start and rest):
        return
    for part, pairs in (f"In the warm start, up to step {run.warm_start_steps}", warm_start), ("In RL after it", rest):
        yield f"{part}, {', and '.join(_movement(pairs, score) for score in main.names)}."


def _movement(pairs: Sequence[Paired], score: str) -> str:
    """A clause such as `pass@1 rose from 1.4% to 33.8% (+32.4 points, 95% interval +25.0 to +39.8)`."""

    def mean(benchmarks: Sequence[list[Tally]]) -> str:
        return percent(float(np.mean([np.mean(per_problem(score, tallies)) for tallies in benchmarks])))

    before = mean([benchmark.before for benchmark in pairs])
    after = mean([benchmark.after for benchmark in pairs])
    difference = change(pairs, score)
    points = f"{100 * difference['value']:+.1f} points"
    interval = f"95% interval {100 * difference['low']:+.1f} to {100 * difference['high']:+.1f}"
    if difference["low"] <= 0 <= difference["high"]:
        return f"{spoken(score)} went from {before}% to {after}%, which is within noise ({points}, {interval})"
    verb = "rose" if difference["low"] > 0 else "fell"
    return f"{spoken(score)} {verb} from {before}% to {after}% ({points}, {interval})"


def _from_metrics(run: Trained) -> Iterator[str]:
    """What the metrics say, for a run that has no two evaluations to compare."""
    rewarded = StepRange([row for row in run.rl_metrics if row.get("reward") is not None])
    losses = [row for row in run.metrics if row.get("warm_start") and row.get("loss") is not None]
    if len(rewarded.rows) > 1:
        early = rewarded.first_third
        late = rewarded.last_third
        yield (
            f"The mean reward in training was {early.mean('reward'):.3f} in {early}, and {late.mean('reward'):.3f} in "
            f"{late}."
        )
    elif rewarded.rows:
        yield f"The mean reward in training was {rewarded.mean('reward'):.3f} in {rewarded}."
    if len(losses) > 1:
        yield f"The warm start's loss went from {losses[0]['loss']:.3g} to {losses[-1]['loss']:.3g}."
    if run.metrics and not run.evaluations:
        yield "Nothing was evaluated. To measure the gain on other problems, give --eval-data or --holdout."
