"""eval, score and report."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import Field

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.evaluation.settings import EvalConfig, ScoreSettings
from curverl.jsonl import Row
from curverl.settings import Settings

if TYPE_CHECKING:
    from curverl.stats.scores import Benchmarks

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)


class RewardFlags(Settings):
    reward_column: str | None = None
    """Take rewards from this column, and do not grade. For lm-evaluation-harness, METRIC or METRIC,FILTER."""


class _GroupFlags(Settings):
    rollouts: int = Field(8, ge=2, le=65_536)
    """Say what share of training's groups of this size would have a gradient."""


def take(kind: type[S], values: Row) -> S:
    """These settings, taken out of the parsed flags."""
    return kind.load({key: values.pop(key) for key in kind.model_fields if key in values})


def _show(scores: Row, tallies: "Benchmarks", groups: _GroupFlags, as_json: bool) -> None:
    """Unless --rollouts is given, the JSON is that of eval.json."""
    from curverl.stats.scores import fewest_samples, useful_groups

    size, n, is_asked = groups.rollouts, fewest_samples(tallies), bool(groups.model_fields_set)
    key, too_few = f"useful_groups@{size}", ""
    shares: Row = {}
    if size <= n:
        shares = {name: useful_groups([tallies[name]], size) for name in scores.get("benchmarks", ())}
        shares[""] = useful_groups(list(tallies.values()), size)
    else:
        too_few = (
            f"The share of groups with a gradient at --rollouts {size} needs {size} samples of every problem, and one "
            f"has only {n}; draw more{', or lower --rollouts' * (n > 1)}."
        )
    if as_json:
        if is_asked and too_few:
            log.warning(too_few)
        for name, share in shares.items() if is_asked else ():
            (scores["benchmarks"][name] if name else scores)[key] = share
        printing.say(json.dumps(scores, indent=1))
        return
    printing.summary(scores)
    printing.say()
    if too_few:
        printing.say(too_few)
    else:
        printing.say(f"Groups with a gradient at --rollouts {size}, in %: {printing.with_interval(shares.pop(''))}")
        printing.table([[f"  {name}", printing.with_interval(share)] for name, share in shares.items()])


def evaluate(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--config", metavar="RECIPE.toml", help="Settings, which flags override.")
    parser.add_argument("--json", action="store_true", help="Print eval.json.")
    parser.add_settings(EvalConfig)
    parser.add_settings(_GroupFlags)
    values = parser.parse(arguments)
    from curverl.evaluation.evaluate import evaluate
    from curverl.runs.eval_folder import EvalFolder

    recipe, as_json, groups = values.pop("config"), values.pop("json"), take(_GroupFlags, values)
    scores = evaluate(recipe, **values)
    if printing.is_first_process():
        _show(scores, EvalFolder(Path(EvalConfig.load(recipe, **values).out)).tallies(), groups, as_json)


def score(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="SAMPLES", help="Files of samples, or evaluation folders."
    )
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON, as fractions.")
    for kind in ScoreSettings, RewardFlags, _GroupFlags:
        parser.add_settings(kind)
    values = parser.parse(arguments)
    from curverl.evaluation.results import read_results
    from curverl.stats.scores import summarise

    paths, as_json = values.pop("files"), values.pop("json")
    groups, rewards = take(_GroupFlags, values), take(RewardFlags, values)
    settings = ScoreSettings.load(**values)
    tallies = read_results(paths, settings, rewards.reward_column).tallies
    _show(summarise(tallies, settings.k, settings.majority), tallies, groups, as_json)


def report(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="Run, evaluation or comparison folders.")
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="The page. Default: report.html."
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="DIR",
        help="Also write each chart as SVG, and the table as CSV, Markdown and LaTeX.",
    )
    values = parser.parse(arguments)
    from curverl.report.page import write_report

    write_report(**values)
    printing.say(f"Report: {values['out']}")
