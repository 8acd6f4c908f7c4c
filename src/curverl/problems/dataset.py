"""A data set as problems."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from curverl.errors import UserError
from curverl.jsonl import MAX_ROW_CHARACTERS, Row
from curverl.problems.columns import Chat, Columns, Unusable, could_be_header
from curverl.problems.config import ColumnSettings
from curverl.problems.tables import read_source

log = logging.getLogger(__name__)

_ROWS_TO_CHOOSE_BY = 100
_ASKS_FOR_FORMAT = re.compile(r"(?:^|(?<=[.?!$\n]))[^.?!$\n]{0,200}(?:\\boxed|step by step)[^\n]{0,40}?(?:\.|$)")


@dataclass(frozen=True, slots=True)
class Problem:
    id: int  # its place among the rows, from 0
    text: str
    gold: Any
    chat: Chat | None = None
    row: Row | None = None


@dataclass(frozen=True)
class Dataset:
    source: str
    columns: Columns
    problems: list[Problem]
    skipped: dict[str, list[str]]  # for each reason, where

    @property
    def name(self) -> str:
        path = Path(self.source)
        if path.stem.lower() in ("test", "train", "validation", "dev", "data") and path.is_file():
            return f"{path.resolve().parent.name}-{path.stem}"
        return path.stem if path.is_file() else path.name

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for problem in self.problems:
            digest.update(json.dumps([problem.chat or problem.text, problem.gold], default=str).encode())
        return f"{len(self.problems)} problems, {digest.hexdigest()[:12]}"

    def skipped_lines(self) -> list[str]:
        return [
            f"{len(places)} {'row' if len(places) == 1 else 'rows'} with {reason} "
            f"({', '.join(places[:3])}{', ...' * (len(places) > 3)})"
            for reason, places in self.skipped.items()
        ]


def load(
    source: str,
    settings: ColumnSettings,
    *,
    maths: bool = True,
    usual_split: str = "train",
    flags: str = "--",
    keep_rows: bool = False,
) -> Dataset:
    """The problems of a file, folder, pattern or name. `maths` is false for a user's grader.

    `flags` is what the column flags start with, for messages. `keep_rows` fills each `Problem.row`.
    """
    rows = read_source(source, settings.split, usual_split, partial(could_be_header, settings))
    rows = ((where, row) for where, row in rows if any(cell not in (None, "") for cell in row.values()))
    if not (top := list(islice(rows, _ROWS_TO_CHOOSE_BY))):
        raise UserError(f"{source} has no rows; it needs a problem and its answer in each")
    columns = Columns.choose([row for _, row in top], settings, source, flags)
    dataset = Dataset(source, columns, [], defaultdict(list))
    for number, (where, row) in enumerate(chain(top, rows)):
        try:
            (text, chat), gold = columns.read_problem(row), columns.read_gold(row, maths, settings.raw_gold)
        except Unusable as reason:
            dataset.skipped[str(reason)].append(where)
            continue
        if len(text) > MAX_ROW_CHARACTERS:
            raise UserError(f"{source}, {where}: over the limit of {MAX_ROW_CHARACTERS:,} characters a row")
        dataset.problems.append(Problem(number, text, gold, chat, row if keep_rows else None))
        if len(dataset.problems) == settings.limit:
            break
    if not dataset.problems:
        raise UserError(
            f"{source} has no usable row: {'; '.join(dataset.skipped_lines())}. It was read with "
            f"{flags}problem-column {columns.problem!r} and {flags}gold-column {columns.gold!r}"
        )
    for line in dataset.skipped_lines():
        log.warning("%s: skipped %s", source, line)
    return dataset


def warn_of_overlap(training: Dataset, *evaluations: Dataset) -> None:
    """Letter case, spacing and a sentence that asks for a box do not make a problem new."""

    def essence(problem: Problem) -> str:
        asks = "\\boxed" in problem.text or "step by step" in problem.text
        return "".join(((asks and _ASKS_FOR_FORMAT.sub("", problem.text).strip()) or problem.text).casefold().split())

    trained = set(map(essence, training.problems if evaluations else ()))
    for evaluation in evaluations:
        if shared := sum(essence(problem) in trained for problem in evaluation.problems):
            log.warning(
                "%d of the %d problems in %s also stand in the training data, so its scores will overstate the gain",
                shared, len(evaluation.problems), evaluation.source,
            )  # fmt: skip
