"""data."""

import json
from pathlib import Path

from pydantic import Field

from curverl import usercode
from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.grading.registry import make_grader
from curverl.grading.settings import GraderSettings
from curverl.tasks import dataset
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.export import write_verl
from curverl.tasks.settings import ColumnSettings, PromptSettings
from curverl.tasks.tokenizing import fit_prompts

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
    task = DatasetTask(loaded, flags, make_grader(GraderSettings(grader=grader)))
    skipped = loaded.skipped_lines()
    if flags.model:
        from curverl.models.loading import load_tokenizer

        tokenizer, context = load_tokenizer(flags.model, flags.trust_remote_code)
        prompts, _ = fit_prompts(task, tokenizer, context, flags.max_prompt_tokens, None)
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
    say(f"{''.join(task.ask(first, tokenizer))[:_SHOWN_CHARACTERS]}\nIts gold: {first.gold}")
