"""demo, train and compare."""

from pathlib import Path

from curverl import jsonl
from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.training.settings import TrainConfig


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
    if config.evaluates:
        printing.figures({name: jsonl.read_json(out / name / "eval.json") for name in ("before", "after")})
    say(f"Model: {out / 'model'}\nReport: {out / 'report.html'}")


def compare(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--config", metavar="RECIPE.toml", help="Settings, which flags override.")
    parser.add_argument(
        "--rules", default="curverl,maxrl,grpo", help="The rules to train with. Default: curverl,maxrl,grpo."
    )
    parser.add_argument("--seeds", type=int, default=5, help="How many, counting on from --seed. Default: 5.")
    parser.add_settings(TrainConfig, leave_out={"rule"})
    values = parser.parse(arguments)
    from curverl.workflows.compare import compare

    rules, seeds = [rule.strip() for rule in values.pop("rules").split(",")], values.pop("seeds")
    recipe = TrainConfig.load(values.pop("config"), **values)
    result = compare(recipe, rules, seeds)
    say(f"Report: {Path(recipe.out) / 'report.html'}\n")
    means = [[rule, *(f"{100 * value:.1f}" for value in own.values())] for rule, own in result["means"].items()]
    printing.table([["mean (%)", *result["means"][rules[0]]], *means])
    over = "problems and seeds" if seeds > 1 else "problems alone, since there is one seed"
    say(f"\nPaired differences in points, with 95% intervals over {over}:")
    printing.table(
        [
            [f"{row['rule']} - {row['against']}", row["figure"], printing.with_interval(row, "+"), row["verdict"]]
            for row in result["differences"]
        ],
        4,
    )
