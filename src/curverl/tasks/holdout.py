"""Setting aside some of a data set's problems for evaluation."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from curverl import files
from curverl.errors import UserError
from curverl.tasks.dataset import Dataset, essence

NAME = "holdout"


def hold_out(dataset: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """What is left to train on, and up to `count` problems, numbered afresh. Duplicates stay together.

    A hash of its text draws each problem, so the choice depends on no seed of the run, nor on the rows' order.
    """
    if count >= len(dataset.problems):
        raise UserError(f"--holdout {count} leaves none of the {len(dataset.problems)} problems to train on; lower it")
    copies, held = defaultdict[bytes, list[int]](list), set[int]()
    for problem in dataset.problems:
        copies[hashlib.sha256(essence(problem).encode(errors="replace")).digest()].append(problem.id)
    for _, ids in sorted(copies.items()):
        held.update(ids if len(held) + len(ids) <= count else ())
    if not held:
        raise UserError(f"every problem of {dataset.source} has over {count} copies; raise --holdout")
    aside = [replace(problem, id=new) for new, problem in enumerate(p for p in dataset.problems if p.id in held)]
    rest = [problem for problem in dataset.problems if problem.id not in held]
    return replace(dataset, problems=rest), replace(dataset, problems=aside)


def write_rows(dataset: Dataset, path: Path) -> None:
    """As they were read, so that `curverl eval` finds the same problems there."""
    files.write_text(path, "".join(json.dumps(problem.row, default=str) + "\n" for problem in dataset.problems))
