"""data."""

import json
from pathlib import Path

from pydantic import Field

from curverl import usercode
from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.grading.config import GraderSettings
from curverl.problems import dataset
from curverl.problems.config import ColumnSettings, PromptSettings
from curverl.problems.export import write_verl
from curverl.problems.prompts import fit_prompts, render, warn_of_format

_SHOWN_CHARACTERS = 4000


class _DataFlags(PromptSettings, ColumnSettings):
    grader: str = "math"
    """Read the golds as for this grader, which is not started."""
    model: str | None = None
    """Show the prompt in this model's chat template, and drop what is too long for it."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """With --model, longer prompts are dropped."""
    trust_remote_code: bool = False
    """Allow a model that brings its own Python code to run it."""


def data(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="DATA", help="A file, a folder, a hub name or a short name.")
    parser.add_argument("--json", action="store_true", help="Print one problem a line.")
    parser.add_argument("--to-verl", type=Path, metavar="OUT.parquet", help="Write the problems in verl's layout.")
    parser.add_settings(_DataFlags, leave_out={"stop"})
    values = parser.parse(arguments)
    source, as_json, to_verl = values.pop("source"), values.pop("json"), values.pop("to_verl")
    flags, tokenizer = _DataFlags.load(**values), None
    grader = GraderSettings.load(grader=flags.grader).grader
    loaded = dataset.load(source, flags, maths=not usercode.is_reference(grader), keep_rows=bool(to_verl))
    warn_of_format(loaded, flags, grader)
    skipped = loaded.skipped_lines()
    if flags.model:
        from curverl.engine.loading import load_tokenizer

        tokenizer, context = load_tokenizer(flags.model, flags.trust_remote_code)
        prompts, _ = fit_prompts(loaded, flags, tokenizer, context, flags.max_prompt_tokens, None)
        skipped += [f"{dropped} with an over-long prompt"] if (dropped := len(loaded.problems) - len(prompts)) else []
        loaded.problems[:] = [prompt.problem for prompt in prompts]
    if to_verl:
        write_verl(loaded, flags, flags, to_verl)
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
