"""demo, train and compare."""

import logging
from pathlib import Path

from curverl import jsonl
from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.settings import flag
from curverl.training.settings import TrainConfig

log = logging.getLogger(__name__)


def demo(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="The run folder. Default: runs/demo.")
    out = parser.parse(arguments)["out"]
    from curverl.workflows.demo import demo

    outcomes = demo(out)
    before, after = outcomes.values()
    printing.figures({name: {key: own.summary[key] for key in ("pass@1", "pass@8")} for name, own in outcomes.items()})
    say(
        f"\nPart of the gain is format: a whole number in a closed box went from {before.well_formed:.0%} to "
        f"{after.well_formed:.0%} of responses."
    )
    say(
        f"Among those responses, {before.right_if_well_formed:.0%} were right before and "
        f"{after.right_if_well_formed:.0%} after."
    )
    say(f"Report: {out / 'report.html'}")


def train(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--config", metavar="RECIPE.toml", help="Settings, which flags override.")
    parser.add_settings(TrainConfig)
    values = parser.parse(arguments)
    from curverl.training.train import train

    config = TrainConfig.load(values.pop("config"), **values)
    out = train(config)
    if printing.is_first_process():
        _say_findings(out)
    if config.evaluates:
        printing.figures({name: jsonl.read_json(out / name / "eval.json") for name in ("before", "after")})
    say(f"Model: {out / 'model'}\nReport: {out / 'report.html'}")


def _say_findings(out: Path) -> None:
    from curverl.report.findings import findings
    from curverl.report.sources import read_sources

    found = findings(read_sources([out]).runs[0])
    say("Findings:" if found else "Findings: none.")
    for finding in found:
        say(f"- {finding.claim}. {finding.evidence}\n  {finding.advice}")
    say()


def compare(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--config", metavar="RECIPE.toml", help="Settings, which flags override.")
    parser.add_argument(
        "--rules", default="curverl,maxrl,grpo", help="The rules to train with. Default: curverl,maxrl,grpo."
    )
    parser.add_argument("--seeds", type=int, default=5, help="How many, counting on from --seed. Default: 5.")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="Cross a setting's values, such as lr=1e-6,3e-6, with the rules and seeds. May be repeated.",
    )
    parser.add_settings(TrainConfig, leave_out={"rule"})
    values = parser.parse(arguments)
    from curverl.workflows.arms import read_varied, with_values
    from curverl.workflows.compare import compare

    rules, seeds = [rule.strip() for rule in values.pop("rules").split(",")], values.pop("seeds")
    varied = read_varied(values.pop("vary"))
    for key in varied:
        if values.pop(key.replace(".", "_"), None) is not None:
            log.warning("%s is not used, since --vary gives its values", flag(key))
    # The first values complete the recipe, which may lack a setting that is varied, such as the model.
    firsts = {key: own[0] for key, own in varied.items() if not key.startswith("rule_options.")}
    recipe = TrainConfig.load(values.pop("config"), **with_values(values, firsts))
    result = compare(recipe, rules, seeds, varied)
    say(f"Report: {Path(recipe.out) / 'report.html'}\n")
    means = [[rule, *(f"{100 * value:.1f}" for value in own.values())] for rule, own in result["means"].items()]
    printing.table([["mean (%)", *next(iter(result["means"].values()))], *means])
    if frontier := result.get("frontier"):
        say(f"\nOn the frontier of {' and '.join(frontier['figures'])}: {'; '.join(frontier['arms'])}")
    over = "problems and seeds" if seeds > 1 else "problems alone, since there is one seed"
    say(f"\nPaired differences in points, with 95% intervals over {over}:")
    printing.table(
        [
            [f"{row['rule']} - {row['against']}", row["figure"], printing.with_interval(row, "+"), row["verdict"]]
            for row in result["differences"]
        ],
        4,
    )
