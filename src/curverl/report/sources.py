"""What the report shows, read from folders that may still be growing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from curverl import jsonl
from curverl.errors import UserError
from curverl.jsonl import Row
from curverl.runs.eval_folder import EvalFolder
from curverl.runs.folder import Folder
from curverl.runs.run import Run
from curverl.stats.scores import Tally

_EXAMPLES = 4
_SAMPLES_LOOKED_AT = 5000


@dataclass(frozen=True)
class Scored:
    label: str
    family: str  # what it has in common with the same run under other seeds
    tallies: dict[str, list[Tally]]
    summary: Row
    examples: list[Row]
    dropped: int
    grader_failures: int
    folder: EvalFolder


@dataclass(frozen=True)
class Trained:
    label: str
    config: Row
    metrics: list[Row]
    examples: list[Row]
    evaluations: list[tuple[int, Scored]]  # by step
    arm: str  # in a comparison, its rule and varied settings, as its folder's name has them


@dataclass
class Sources:
    runs: list[Trained] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)


def read_sources(paths: Sequence[Path]) -> Sources:
    found = list({path.resolve(): None for given in paths for path in _members(given)})
    sources = Sources()
    for path in found:
        is_unique = sum(other.name == path.name for other in found) == 1
        label = path.name if is_unique else f"{path.parent.name}/{path.name}"
        if Folder(path).kind == "run":
            _add_run(sources, Run(path), label, alone=len(found) == 1)
        elif scored := _scored(EvalFolder(path), label, label):
            sources.scored.append(scored)
        else:
            sources.unfinished.append(f"{label} is still sampling.")
    return sources


def _members(path: Path) -> list[Path]:
    kind = Folder(path).kind
    if kind is None:
        raise UserError(f"{path} is not a run or evaluation folder; give the --out of train, eval or compare")
    return [file.parent for file in sorted(path.glob("*/manifest.json"))] if kind == "comparison" else [path]


def _add_run(sources: Sources, run: Run, label: str, alone: bool) -> None:
    config, metrics, evaluations = run.config(), run.metrics(), []
    arm = named[1].replace("+", " ") if (named := re.fullmatch(r"(.+)-seed\d+", run.path.name)) else ""
    for path in [run.path / "before", *(run.at("evals", step) for step in run.steps_in("evals")), run.path / "after"]:
        family = "before" if path.name == "before" else family_of(arm, config)
        if scored := _scored(EvalFolder(path), path.name if alone else f"{label} {path.name}", family):
            evaluations.append((EvalFolder(path).fact("step"), scored))
    # The table has the start and the latest; the rest make a curve.
    sources.scored += [scored for _, scored in evaluations[:1] + evaluations[1:][-1:]]
    if len(metrics) < config.get("steps", 1):
        sources.unfinished.append(f"{label} has done {len(metrics)} of {config.get('steps', 'its')} steps.")
    completions = run.completions()
    examples = completions[:2] + completions[2:][-_EXAMPLES:]
    sources.runs.append(Trained(label, config, metrics, examples, evaluations, arm))


def family_of(arm: str, config: Row) -> str:
    """What tells runs apart where there are too many to name each."""
    return arm if "=" in arm else str(config.get("rule"))


def _scored(folder: EvalFolder, label: str, family: str) -> Scored | None:
    if not (folder.kind and folder.is_scored):
        return None
    examples: list[Row] = []
    for file in folder.samples_files():
        rows = [row for _, row in islice(jsonl.read(file, growing=True), _SAMPLES_LOOKED_AT)]
        for is_right in True, False:
            one_a_problem = {
                row.get("problem_id"): row for row in reversed(rows) if (row.get("reward") == 1) == is_right
            }
            examples += list(one_a_problem.values())[-_EXAMPLES // 2 :]
    dropped = sum(folder.manifest().get("dropped_prompts", {}).values())
    return Scored(
        label,
        family,
        folder.tallies(),
        folder.summary(),
        examples,
        dropped,
        folder.manifest().get("grader_failures", 0),
        folder,
    )
