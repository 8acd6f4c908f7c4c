"""An evaluation folder's samples and scores."""

import re
from pathlib import Path
from typing import Any

from curverl import files, jsonl
from curverl.errors import UserError
from curverl.runs.folder import Folder
from curverl.stats.scores import Benchmarks, Tally


class Evaluation(Folder):
    def samples_file(self, benchmark: str, alone: bool) -> Path:
        return self.path / ("samples.jsonl" if alone else f"samples-{re.sub(r'[^A-Za-z0-9_.-]', '_', benchmark)}.jsonl")

    def samples_files(self) -> list[Path]:
        return sorted(self.path.glob("samples*.jsonl"))

    @property
    def is_scored(self) -> bool:
        return (self.path / "eval.json").exists()

    def write_scores(self, benchmarks: Benchmarks, summary: dict[str, Any]) -> None:
        rows = [{"benchmark": name, **vars(tally)} for name, tallies in benchmarks.items() for tally in tallies]
        with files.replacing(self.path / "tallies.jsonl") as partial:
            jsonl.append(partial, rows)
        files.write_json(self.path / "eval.json", summary)

    def tallies(self) -> dict[str, list[Tally]]:
        benchmarks: dict[str, list[Tally]] = {}
        for number, row in jsonl.read(file := self.path / "tallies.jsonl"):
            try:
                benchmarks.setdefault(row.pop("benchmark"), []).append(Tally(**row))
            except (KeyError, TypeError):
                raise UserError(f"{file}, line {number} is damaged; run the evaluation's command again") from None
        return benchmarks
