"""data, weights and doctor."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.problems import dataset
from curverl.problems.config import ColumnSettings, PromptSettings
from curverl.problems.export import write_verl
from curverl.problems.prompts import fit_prompts, render
from curverl.settings import Names, Settings

_SHOWN_CHARACTERS = 4000


class _DataFlags(PromptSettings, ColumnSettings):
    model: str | None = None
    """Show the prompt in this model's chat template, and drop what is too long for it."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """With --model, longer prompts are dropped."""
    trust_remote_code: bool = False
    """Allow a model that brings its own Python code to run it."""


class _WeightsFlags(Settings):
    rules: Names = ("curverl", "maxrl", "grpo", "reinforce")
    """Default: curverl,maxrl,grpo,reinforce."""
    rule_options: dict[str, Any] = Field(default_factory=dict)
    """Each goes to the rules that take it."""
    window: int = Field(10, ge=0)
    """Steps that CurveRL's reference remembers."""
    rollouts: int | None = Field(None, ge=2, le=4096)
    """Responses a prompt. Default: the run's, or 8."""
    out: Path = Path("weights.svg")
    """The figure. Default: weights.svg."""


def data(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="DATA", help="A file, a folder, a hub name or a short name.")
    parser.add_argument("--json", action="store_true", help="Print one problem a line.")
    parser.add_argument("--to-verl", type=Path, metavar="OUT.parquet", help="Write the problems in verl's layout.")
    parser.add_settings(_DataFlags, leave_out={"stop"})
    values = parser.parse(arguments)
    source, as_json, to_verl = values.pop("source"), values.pop("json"), values.pop("to_verl")
    flags, tokenizer = _DataFlags.load(**values), None
    loaded = dataset.load(source, flags)
    skipped = loaded.skipped_lines()
    if flags.model:
        from curverl.engine.loading import load_tokenizer

        tokenizer, context = load_tokenizer(flags.model, flags.trust_remote_code)
        prompts, _ = fit_prompts(loaded, flags, tokenizer, context, flags.max_prompt_tokens, None)
        skipped += [f"{dropped} with an over-long prompt"] if (dropped := len(loaded.problems) - len(prompts)) else []
        loaded.problems[:] = [prompt.problem for prompt in prompts]
    if to_verl:
        write_verl(loaded, flags, to_verl)
    if as_json:
        for problem in loaded.problems:
            say(json.dumps({"problem_id": problem.id, "problem": problem.text, "gold": problem.gold}, default=str))
        return
    facts = [
        ["Problem from", loaded.columns.problem],
        ["Gold from", loaded.columns.gold],
        ["Problems", str(len(loaded.problems))],
    ]
    facts += [
        ["Distinct", str(len({problem.text for problem in loaded.problems}))],
        ["Skipped", "; ".join(skipped) or "none"],
    ]
    printing.table(facts + ([["Written to", str(to_verl)]] if to_verl else []), 2)
    first = loaded.problems[0]
    say(f"\nThe first prompt{'' if tokenizer else ', before any chat template (--model adds it)'}:")
    say(f"{render(first, flags, tokenizer)[:_SHOWN_CHARACTERS]}\nIts gold: {first.gold}")


def weights(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", type=Path, metavar="RATES", help="A run folder, or a file of pass rates.")
    parser.add_settings(_WeightsFlags)
    values = parser.parse(arguments)
    from curverl.workflows.weights import prompt_shares, read_history, weigh_history, write_figure

    source, flags = values.pop("source"), _WeightsFlags.load(**values)
    steps, rollouts = read_history(source, flags.rollouts)
    shares, results = (
        prompt_shares(steps, rollouts),
        weigh_history(steps, rollouts, flags.rules, flags.window, flags.rule_options),
    )
    write_figure(flags.out, shares, results)
    say(
        f"{sum(map(len, steps))} pass rates in {len(steps)} steps. "
        "Each rule's mean weight (and its share of all weight):\n"
    )
    rows = [["pass rate", "prompts", *results]]
    for passes, share in enumerate(shares):
        cells = (
            "-" if np.isnan(r.weights[passes]) else f"{r.weights[passes]:.3g} ({r.attention[passes]:.0%})"
            for r in results.values()
        )
        rows.append([f"{passes}/{rollouts}", f"{share:.1%}", *cells])
    rows.append(["weight collapse", "", *(f"{r.collapse:.2f}" for r in results.values())])
    rows.append(["gradient, weight 0", "", *(f"{r.silenced:.1%}" for r in results.values())])
    printing.table(rows)
    say(f"\nFigure: {flags.out}")


def doctor(parser: Parser, arguments: list[str]) -> int:
    parser.parse(arguments)
    from curverl.workflows.doctor import examine

    findings = list(examine())
    printing.table([[f.subject, "PROBLEM" if f.is_problem else "ok", f.text] for f in findings], 3)
    return int(any(finding.is_problem for finding in findings))
