"""diff."""

import json
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from pydantic import Field

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.cli.scores import RewardFlags, take
from curverl.errors import excerpt
from curverl.evaluation.settings import ScoreSettings
from curverl.jsonl import Row

if TYPE_CHECKING:
    from curverl.evaluation.diff import Diff, Pair


class _DiffFlags(RewardFlags):
    show: int = Field(10, ge=0)
    """How many of the problems won, and of those lost, to list."""


def diff(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("before", type=Path, metavar="BEFORE", help="An evaluation folder, or a file of samples.")
    parser.add_argument("after", type=Path, metavar="AFTER", help="Another, of the same problems.")
    parser.add_argument("--json", action="store_true", help="Print AFTER less BEFORE as JSON, as fractions.")
    parser.add_settings(_DiffFlags)
    parser.add_settings(ScoreSettings)
    values = parser.parse(arguments)
    from curverl.evaluation.diff import diff

    before, after, as_json = values.pop("before"), values.pop("after"), values.pop("json")
    flags = take(_DiffFlags, values)
    result = diff(before, after, ScoreSettings.load(**values), flags.reward_column)
    if as_json:
        say(json.dumps(result.figures, indent=1))
        return
    for name, own in result.figures.get("benchmarks", {}).items():
        _figures(name, own, result, [name])
    _figures("mean" * (len(result.after) > 1), result.figures, result, list(result.after))
    rose, fell = (sum(sign * pair.gain > 0 for pair in result.pairs) for sign in (1, -1))
    say(f"Of {len(result.pairs)} problems, the pass rate rose on {rose} and fell on {fell}.")
    _problems("Won, never solved before", result.won, flags.show, len(result.after) > 1)
    _problems("Lost, never solved after", result.lost, flags.show, len(result.after) > 1)


def _figures(title: str, figures: Row, result: "Diff", benchmarks: list[str]) -> None:
    from curverl.stats.scores import per_problem

    rows = [[f"{title} (%)" if title else "%", "before", "after", "difference (95% interval)", ""]]
    for name, figure in figures.items():
        if name != "benchmarks":
            sides = (
                fmean(fmean(per_problem(name, own[b])) for b in benchmarks) for own in (result.before, result.after)
            )
            verdict = "higher" if figure["low"] > 0 else "lower" if figure["high"] < 0 else "no difference shown"
            means = (f"{100 * mean:.1f}" for mean in sides)
            rows.append([name.replace("_", " "), *means, printing.with_interval(figure, "+"), verdict])
    printing.table(rows)
    say()


def _problems(title: str, pairs: "list[Pair]", most: int, names_benchmark: bool) -> None:
    say(f"\n{title}: {len(pairs)}" + f" (--show {len(pairs)} lists all)" * (len(pairs) > most))
    rows = []
    for pair in pairs[:most]:
        problem = pair.after.problem_id
        is_text = len(problem) > 60 or " ".join(problem.split()) == pair.text  # The id is the problem itself.
        counts = " to ".join(f"{tally.correct}/{tally.samples}" for tally in (pair.before, pair.after))
        name = f"{pair.benchmark} " * names_benchmark + ("" if is_text and pair.text else problem[:60])
        rows.append([f"  {' '.join(name.split())}", counts, excerpt(pair.text, 70) if pair.text else ""])
    printing.table(rows, 3)
