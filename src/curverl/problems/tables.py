"""Rows from JSONL, JSON, Parquet, CSV and TSV files, folders of them, and hub data sets."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from curverl import jsonl
from curverl.errors import UserError, describe, suggest
from curverl.jsonl import Row
from curverl.problems import builtin

# Each row comes with where it stands, for messages: "line 3", or "row 2" counted from 0.
Rows = Iterator[tuple[str, Row]]
IsHeader = Callable[[Sequence[str]], bool]

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_LINES_ABOVE_HEADER = 20


def column_key(name: object) -> str:
    """Letter case, and spaces or hyphens for underscores, do not tell columns apart."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_source(source: str, split: str | None, usual_split: str, is_header: IsHeader) -> Rows:
    path = Path(source).expanduser()
    if path.is_dir():
        files = _split_files(path, split, usual_split)
        return ((f"{file.name}, {where}", row) for file in files for where, row in read_file(file, is_header))
    if path.exists():
        return read_file(path, is_header)
    if source in builtin.GENERATED:
        return _numbered(builtin.arithmetic(source))
    if source.lower() in builtin.HUB:
        name, own_split = builtin.HUB[source.lower()]
        return read_hub(name, split or own_split, usual_split)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and path.suffix.lower() not in _SUFFIXES:
        return read_hub(source, split, usual_split)
    hint = "check the path" if path.suffix or "/" in source else suggest(source, [*builtin.HUB, *builtin.GENERATED])
    raise UserError(f"{source}: no such file or data set; {hint}")


def _split_files(folder: Path, split: str | None, usual_split: str) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES)
    chosen = [file for file in files if (split or usual_split) in file.stem.lower()]
    if not chosen and (split or len(files) != 1):
        names = ", ".join(file.name for file in files[:10]) or "no data file"
        raise UserError(f"{folder} has no {split or usual_split!r} file (it holds {names}); name the file itself")
    return chosen or files


def read_file(path: Path, is_header: IsHeader, *, growing: bool = False) -> Rows:
    match path.suffix.lower():
        case ".parquet":
            return _numbered(_parquet(path))
        case ".csv" | ".tsv":
            return _delimited(path, is_header)
        case ".json" | ".jsonl" if _starts_an_array(path):
            return _numbered(_array(path))
        case ".json" | ".jsonl" | ".ndjson" | "":
            return ((f"line {number}", row) for number, row in jsonl.read(path, growing=growing))
    raise UserError(f"{path}: unknown kind of file; save it as one of {', '.join(_SUFFIXES)}")


def _numbered(rows: Iterator[Row]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def _starts_an_array(path: Path) -> bool:
    with jsonl.open_text(path) as file:
        return file.buffer.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _array(path: Path) -> Iterator[Row]:
    for number, row in enumerate(jsonl.read_json(path)):
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number}: expected a JSON object, found a {type(row).__name__}")
        yield row


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({describe(error)}); write or fetch it again") from None


def _delimited(path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(jsonl.MAX_ROW_CHARACTERS)
    with jsonl.open_text(path) as file:
        lines = jsonl.lines(file, path)
        top = list(islice(lines, _LINES_ABOVE_HEADER))
        if not top:
            return
        # The header is the first line that names the wanted columns or, failing that, the widest.
        readings = [
            (n, sep, next(csv.reader([line], delimiter=sep), [])) for n, line in enumerate(top) for sep in ",\t;|"
        ]
        widest = max(readings[:12], key=lambda reading: len(reading[2]))
        above, separator, header = next((r for r in readings if is_header(r[2])), widest)
        keys = [column_key(name) for name in header if name.strip()]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}; rename one")
        reader = csv.reader(chain(top[above + 1 :], lines), delimiter=separator, strict=True)
        line = above + 2
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
                if any(cell.strip() for cell in cells):
                    cells += [""] * (len(header) - len(cells))
                    yield (
                        f"line {line}",
                        {name.strip(): c for name, c in zip(header, cells, strict=False) if name.strip()},
                    )
                line = above + 2 + reader.line_num
        except csv.Error as error:
            raise UserError(
                f'{path}, line {line}: {error}; put a cell that holds {separator!r} or " in quotes, '
                "and double its own quotes"
            ) from None


def read_hub(source: str, split: str | None, usual_split: str) -> Rows:
    """`owner/name`, or `owner/name:configuration`."""
    import datasets

    name, _, configuration = source.partition(":")
    try:
        splits = datasets.load_dataset(name, configuration or None)
    except Exception as error:
        raise UserError(
            f"{source} is no file here, and did not load as a hub data set ({describe(error)}). Check the name "
            "and the network, add :CONFIGURATION if it has several, or run `hf auth login` if it is gated"
        ) from None
    wanted = split or (usual_split if len(splits) > 1 else next(iter(splits)))
    if wanted not in splits:
        raise UserError(f"{source} has no split {wanted!r}; give --split one of {', '.join(splits)}")
    return _numbered(iter(splits[wanted]))
