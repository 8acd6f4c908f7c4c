"""data."""

import json
from contextlib import closing
from pathlib import Path

from pydantic import Field

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.cli.printing import say
from curverl.errors import UserError
from curverl.grading.registry import make_grader
from curverl.grading.settings import GraderSettings
from curverl.settings import read_recipe
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.export import write_verl
from curverl.tasks.settings import ColumnSettings, MixtureSettings, PromptSettings
from curverl.tasks.tokenizing import fit_prompts

_SHOWN_CHARACTERS = 4000


class _DataFlags(MixtureSettings, GraderSettings, PromptSettings, ColumnSettings):
    data: str = ""
    model: str | None = None
    """Show the prompt in this model's chat template, and drop what is too long for it."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """With --model, longer prompts are dropped."""
    trust_remote_code: bool = False
    """Allow a model that brings its own Python code to run it."""


def data(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="DATA", help="A file, a folder, a hub name, a short name or a recipe.")
    parser.add_argument("--json", action="store_true", help="Print one problem a line.")
    parser.add_argument("--to-verl", type=Path, metavar="OUT.parquet", help="Write the problems in verl's layout.")
    parser.add_settings(_DataFlags, leave_out={"stop", "data"})
    values = parser.parse(arguments)
    source, as_json, to_verl = values.pop("source"), values.pop("json"), values.pop("to_verl")
    recipe = read_recipe(Path(source)) if source.endswith(".toml") else {"data": source}
    flags = _DataFlags.load({key: value for key, value in recipe.items() if key in _DataFlags.model_fields}, **values)
    if not (tasks := flags.task_settings()) or (to_verl and len(tasks) > 1):
        raise UserError(f"{source} must name {'one task, for --to-verl' if tasks else 'data or [[tasks]]'}")
    for settings in tasks:
        with closing(make_grader(settings)) as grader:
            _show(DatasetTask.load(settings, grader, keep_rows=bool(to_verl)), flags, as_json, to_verl)


def _show(task: DatasetTask, flags: _DataFlags, as_json: bool, to_verl: Path | None) -> None:
    loaded, name, tokenizer = task.dataset, task.settings.name, None
    skipped = loaded.skipped_lines()
    if flags.model:
        from curverl.models.loading import load_tokenizer

        tokenizer, context = load_tokenizer(flags.model, flags.trust_remote_code)
        prompts, _ = fit_prompts(task, tokenizer, context, flags.max_prompt_tokens, None)
        skipped += [f"{dropped} with an over-long prompt"] if (dropped := len(loaded.problems) - len(prompts)) else []
        loaded.problems[:] = [prompt.problem for prompt in prompts]
    if to_verl:
        write_verl(task, to_verl)
    if as_json:
        for problem in loaded.problems:
            row = {"problem_id": problem.id, "problem": problem.text, "gold": problem.gold}
            say(json.dumps(({"task": name} if name else {}) | row, default=str))
        return
    facts = [["Task", name]] if name else []
    facts += [
        ["Problem from", loaded.columns.problem],
        ["Gold from", loaded.columns.gold or "none"],
        ["Problems", str(len(loaded.problems))],
    ]
    facts += [
        ["Distinct", str(len({problem.text for problem in loaded.problems}))],
        ["Skipped", "; ".join(skipped) or "none"],
    ]
    printing.table(facts + ([["Written to", str(to_verl)]] if to_verl else []), 2)
    question = task.ask(first := loaded.problems[0], tokenizer)
    say(f"\nThe first prompt{'' if tokenizer else ', before any chat template (--model adds it)'}:")
    gold = "It has no gold." if first.gold is None else f"Its gold: {first.gold}"
    say(f"{(question.text + question.response_prefix)[:_SHOWN_CHARACTERS]}\n{gold}" + "\n" * bool(name))
