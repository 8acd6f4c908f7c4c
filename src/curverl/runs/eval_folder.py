"""An evaluation folder's samples and scores."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from curverl import files, jsonl
from curverl.jsonl import Row
from curverl.runs import formats
from curverl.runs.folder import Folder
from curverl.stats.scores import Benchmarks, Tally

SAMPLE_KEYS = {
    "benchmark", "problem_id", "sample", "problem", "gold", "completion", "tokens", "truncated", "thought_opened",
    "reward", "timed_out", "failure", "shaping",
}  # fmt: skip
_AGAIN = "run the evaluation's command again"


class EvalFolder(Folder):
    def samples_homes(self, benchmarks: Collection[str]) -> dict[str, Path]:
        """A file for each benchmark, also where a file system could not tell their names apart."""
        stems = {name: "-" + re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:200] for name in benchmarks}
        uses = Counter(stem.lower() for stem in stems.values())
        stems |= {n: f"{s}-{zlib.crc32(ascii(n).encode()):08x}" for n, s in stems.items() if uses[s.lower()] > 1}
        return {name: self.path / f"samples{stem * (len(stems) > 1)}.jsonl" for name, stem in stems.items()}

    def samples_files(self) -> list[Path]:
        return sorted(self.path.glob("samples*.jsonl"))

    @property
    def is_scored(self) -> bool:
        return (self.path / "eval.json").exists()

    def write_scores(self, benchmarks: Benchmarks, summary: Row) -> None:
        rows = [{"benchmark": name, **vars(tally)} for name, tallies in benchmarks.items() for tally in tallies]
        with files.replacing(self.path / "tallies.jsonl") as partial:
            jsonl.append(partial, rows)
        files.write_json(self.path / "eval.json", summary)

    def forget_scores(self) -> None:
        with files.writing(self.path):
            files.remove(self.path / "eval.json")

    def summary(self) -> Row:
        summary: Row = jsonl.read_json(file := self.path / "eval.json")
        formats.check(summary, formats.Summary, file, _AGAIN)
        formats.check({k: v for k, v in summary.items() if k != "benchmarks"}, formats.Figures, file, _AGAIN)
        return summary

    def tallies(self) -> dict[str, list[Tally]]:
        benchmarks: dict[str, list[Tally]] = {}
        for number, row in jsonl.read(file := self.path / "tallies.jsonl"):
            row = formats.migrated("evaluation", "scores", row)
            formats.check(row, formats.TallyRow, f"{file}, line {number}", _AGAIN)
            tally = Tally(row["problem_id"], row["samples"], row["correct"], row["candidates"])
            benchmarks.setdefault(row["benchmark"], []).append(tally)
        return benchmarks

    def write_data_rows(self, rows: Mapping[tuple[str, str], Row | None]) -> None:
        """For a grader that reads them. Rows that JSON cannot hold, such as images, are not stored."""
        with suppress(TypeError):
            files.write_text(self.path / "rows.json", json.dumps([[*key, row] for key, row in rows.items()]))

    def data_rows(self) -> dict[tuple[str, str], Row]:
        """By benchmark and problem."""
        rows = jsonl.read_json(file) if (file := self.path / "rows.json").exists() and self.kind else []
        formats.check(rows, formats.DataRows, file, _AGAIN)
        return {(benchmark, problem): row for benchmark, problem, row in rows}
