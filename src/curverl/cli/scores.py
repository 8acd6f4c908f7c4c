"""eval, score and report."""

import json
from pathlib import Path

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.evaluation.settings import EvalConfig, ScoreSettings
from curverl.jsonl import Row


def _show(scores: Row, as_json: bool) -> None:
    if as_json:
        printing.say(json.dumps(scores, indent=1))
    else:
        printing.summary(scores)


def evaluate(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--config", metavar="RECIPE.toml", help="Settings, which flags override.")
    parser.add_argument("--json", action="store_true", help="Print eval.json.")
    parser.add_settings(EvalConfig)
    values = parser.parse(arguments)
    from curverl.evaluation.evaluate import evaluate

    as_json = values.pop("json")
    _show(evaluate(values.pop("config"), **values), as_json)


def score(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="SAMPLES", help="Files of samples, or evaluation folders."
    )
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON, as fractions.")
    parser.add_settings(ScoreSettings)
    values = parser.parse(arguments)
    from curverl.evaluation.scoring import score

    paths, as_json = values.pop("files"), values.pop("json")
    _show(score(paths, ScoreSettings.load(**values)), as_json)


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
