"""A data set as problems."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from curverl.errors import UserError, excerpt
from curverl.grading.boxes import last_box
from curverl.grading.golds import alternatives, is_prose
from curverl.jsonl import MAX_ROW_CHARACTERS, Row
from curverl.tasks.chats import Chat, Unusable
from curverl.tasks.columns import Columns, could_be_header
from curverl.tasks.settings import ColumnSettings
from curverl.tasks.sources import is_pattern, read_source
from curverl.tasks.tables import Rows, unpacked

log = logging.getLogger(__name__)

_ROWS_TO_CHOOSE_BY = 100
_ASKS_FOR_FORMAT = re.compile(r"(?:^|(?<=[.?!$\n]))[^.?!$\n]{0,200}(?:\\boxed|step by step)[^\n]{0,40}?(?:\.|$)")


@dataclass(frozen=True, slots=True)
class Problem:
    id: int  # its place among the rows, from 0
    text: str
    gold: object
    chat: Chat | None = None
    row: Row | None = None
    prefill: str = ""  # a dropped closing assistant turn that held no answer


@dataclass(frozen=True)
class Dataset:
    source: str
    columns: Columns
    problems: list[Problem]
    skipped: dict[str, list[str]]  # for each reason, where

    @property
    def name(self) -> str:
        path = Path(self.source)
        if is_pattern(self.source):
            folder = next(parent for parent in path.absolute().parents if not is_pattern(str(parent)))
            stem = re.sub(r"\[.*?\]|[*?]", "", unpacked(path).stem).strip("-_.")
            return f"{folder.name}-{stem}".strip("-")
        stem = unpacked(path).stem
        if stem.lower() in ("test", "train", "validation", "dev", "data") and path.is_file():
            return f"{path.resolve().parent.name}-{stem}"
        return stem if path.is_file() else path.name

    def skipped_lines(self) -> list[str]:
        return [
            f"{len(places)} {'row' if len(places) == 1 else 'rows'} with {reason} "
            f"({', '.join(places[:3])}{', ...' * (len(places) > 3)})"
            for reason, places in self.skipped.items()
        ]


def fingerprint(problems: Sequence[Problem]) -> str:
    """Of the problems and their golds, in order."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(json.dumps([problem.chat or problem.text, problem.gold], default=str).encode())
    return f"{len(problems)} problems, {digest.hexdigest()[:12]}"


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
    columns, rows = with_columns(rows, settings, source, flags)
    dataset = Dataset(source, columns, [], defaultdict(list))
    for number, (where, row) in enumerate(rows):
        try:
            (text, chat, closing), gold = columns.read_problem(row), columns.read_gold(row, maths, settings.raw_gold)
        except Unusable as reason:
            dataset.skipped[str(reason)].append(where)
            continue
        if len(text) > MAX_ROW_CHARACTERS:
            raise UserError(f"{source}, {where}: over the limit of {MAX_ROW_CHARACTERS:,} characters a row")
        prefill = closing if closing and not _answers(closing, gold) else ""
        dataset.problems.append(Problem(number, text, gold, chat, row if keep_rows else None, prefill))
        if len(dataset.problems) == settings.limit:
            break
    if not dataset.problems:
        raise UserError(
            f"{source} has no usable row: {'; '.join(dataset.skipped_lines())}. It was read with "
            f"{flags}problem-column {columns.problem!r} and {flags}gold-column {columns.gold!r}"
        )
    for line in dataset.skipped_lines():
        log.warning("%s: skipped %s", source, line)
    if maths:
        _warn_of_prose(dataset, flags)
    return dataset


def with_columns(rows: Rows, settings: ColumnSettings, source: str, flags: str) -> tuple[Columns, Rows]:
    """The columns to read, and the rows that are not blank."""
    rows = ((where, row) for where, row in rows if any(cell not in (None, "") for cell in row.values()))
    if not (top := list(islice(rows, _ROWS_TO_CHOOSE_BY))):
        raise UserError(f"{source} has no rows; it needs a problem and its answer in each")
    return Columns.choose([row for _, row in top], settings, source, flags), chain(top, rows)


def _answers(turn: str, gold: object) -> bool:
    return bool(last_box(turn)) or any(text in turn for text in alternatives(gold))


def _can_be_boxed(gold: object) -> bool:
    texts = gold if isinstance(gold, list) else [gold]
    return any(not isinstance(text, dict) and text != "" and not is_prose(str(text)) for text in texts)


def _warn_of_prose(dataset: Dataset, flags: str) -> None:
    if odd := [problem for problem in dataset.problems if not _can_be_boxed(problem.gold)]:
        log.warning(
            "%s: %d of %d golds look like prose or data that no box can match, such as problem %d's %s. "
            "Give the final answer's column with %sgold-column, or your own --grader",
            dataset.source, len(odd), len(dataset.problems), odd[0].id, excerpt(odd[0].gold), flags,
        )  # fmt: skip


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
