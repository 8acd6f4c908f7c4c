"""Reading files of samples, from any source."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from curverl.errors import UserError, excerpt
from curverl.grading.graders import MAX_COMPLETION_CHARACTERS
from curverl.jsonl import Row
from curverl.problems.tables import column_key, read_file
from curverl.runs.evaluation import Evaluation

_REQUIRED = ("problem_id", "gold", "completion")


class Sample(NamedTuple):
    where: str
    benchmark: str
    problem_id: str
    gold: Any
    completion: str
    row: Row


def _is_header(cells: Sequence[str]) -> bool:
    return set(_REQUIRED) <= set(map(column_key, cells))


def read_samples(paths: Sequence[Path]) -> Iterator[Sample]:
    """A folder stands for its `samples*.jsonl`. A row's benchmark is its `benchmark`, or else its file's name."""
    found = [file for path in paths for file in (Evaluation(path).samples_files() if path.is_dir() else [path])]
    for path in {file.resolve(): file for file in found}.values():
        for place, row in read_file(path, _is_header, growing=True):
            where = f"{path}, {place}"
            if not ("problem_id" in row and "gold" in row and "completion" in row):
                row = {column_key(key): value for key, value in row.items()}
                if missing := [key for key in _REQUIRED if key not in row]:
                    found_keys = ", ".join(excerpt(key, 30) for key in list(row)[:12])
                    raise UserError(
                        f"{where}: no {missing[0]!r}; a sample needs {', '.join(_REQUIRED)}, "
                        f"and this has {found_keys or 'nothing'}"
                    )
            problem_id, completion = row["problem_id"], row["completion"]
            if not isinstance(problem_id, str | int | float) or problem_id == "":
                raise UserError(f"{where}: problem_id must be text or a number, not {excerpt(problem_id)}")
            if not isinstance(completion, str):
                raise UserError(
                    f'{where}: completion must be text, not {excerpt(completion)}; write "" for a sample with no answer'
                )
            if len(completion) > MAX_COMPLETION_CHARACTERS:
                raise UserError(
                    f"{where}: the completion is over the limit of {MAX_COMPLETION_CHARACTERS:,} characters"
                )
            yield Sample(
                where, str(row.get("benchmark") or path.stem), str(problem_id).strip(), row["gold"], completion, row
            )
