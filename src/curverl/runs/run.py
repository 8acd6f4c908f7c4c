"""A run folder's logs, checkpoints and models."""

import logging
import re
import zlib
from pathlib import Path

from curverl import files, jsonl
from curverl.errors import UserError
from curverl.jsonl import Row
from curverl.runs import formats
from curverl.runs.folder import Folder

log = logging.getLogger(__name__)

STATE = "state.json"
_LOGS = ("metrics.jsonl", "completions.jsonl")
_BY_BIN = ("weights", "pass_rate_histogram")


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksums(folder: Path) -> dict[str, int]:
    written = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.name != "checksums.json")
    return {str(file.relative_to(folder)): checksum_of(file) for file in written}


class Run(Folder):
    def at(self, shelf: str, step: int) -> Path:
        """`shelf` is checkpoints, models or evals."""
        return self.path / shelf / f"step-{step:06d}"

    def steps_in(self, shelf: str) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", entry.name) for entry in (self.path / shelf).glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def metrics(self) -> list[jsonl.Row]:
        return self._log("metrics", formats.Metrics)

    def completions(self) -> list[jsonl.Row]:
        return self._log("completions", formats.Logged)

    def _log(self, name: str, shape: type) -> list[jsonl.Row]:
        file, rows = self.path / f"{name}.jsonl", list[jsonl.Row]()
        for number, row in jsonl.read(file, growing=True) if file.exists() else ():
            rows.append(formats.migrated("run", name, row))
            formats.check(rows[-1], shape, f"{file}, line {number}", "repair or delete that line")
            named = {key: value for key, value in rows[-1].items() if "/" in key}
            formats.check(named, dict[str, float | None], f"{file}, line {number}", "repair or delete that line")
            if any(len(rows[-1].get(key, ())) != len(rows[0].get("weights", ())) for key in _BY_BIN):
                raise UserError(f"{file}, line {number} is damaged (its bins differ); repair or delete that line")
        return rows

    def checkpoint_state(self, step: int) -> jsonl.Row:
        return formats.migrated("run", "checkpoint", jsonl.read_json(self.at("checkpoints", step) / STATE))

    @property
    def has_begun(self) -> bool:
        metrics = self.path / _LOGS[0]
        return bool(self.steps_in("checkpoints")) or (metrics.exists() and metrics.stat().st_size > 0)

    def record(self, metrics: jsonl.Row, completions: list[jsonl.Row]) -> None:
        with files.writing(self.path / _LOGS[0]):
            jsonl.append(self.path / _LOGS[1], completions)
            jsonl.append(self.path / _LOGS[0], [metrics], durable=True)

    def seal_checkpoint(self, step: int, state: Row, keep: int) -> None:
        """Finish the checkpoint whose weights stand in its partial folder. Only then do old ones go."""
        path = self.at("checkpoints", step)
        partial = files.partial_of(path)
        files.write_json(partial / STATE, {"version": formats.versions("run")["checkpoint"], "step": step, **state})
        files.write_json(partial / "checksums.json", _checksums(partial))
        files.publish(partial, path)
        for old in self.steps_in("checkpoints")[:-keep]:
            files.remove(self.at("checkpoints", old))

    def newest_intact(self) -> int:
        """The step of the newest checkpoint that matches its checksums, or 0."""
        for step in reversed(self.steps_in("checkpoints")):
            path = self.at("checkpoints", step)
            try:
                stored = jsonl.read_json(path / "checksums.json")
                if isinstance(stored, dict) and STATE in stored and stored.items() <= _checksums(path).items():
                    return step
            except (UserError, OSError):
                pass
            log.warning("%s is damaged, so what came before it is used", path)
        return 0

    def rewind(self, step: int) -> None:
        """Take back what was written after this step's checkpoint. Damaged checkpoints are set aside."""
        logs = dict(zip(_LOGS, (self.metrics(), self.completions()), strict=True))
        with files.writing(self.path):
            for partial in [*self.path.glob(f".*{files.PARTIAL}"), *self.path.glob(f"*/.*{files.PARTIAL}")]:
                files.remove(partial)
            for later in (s for s in self.steps_in("checkpoints") if s > step):
                aside = self.at("checkpoints", later).with_suffix(".damaged")
                files.remove(aside)
                self.at("checkpoints", later).rename(aside)
            for later in (s for s in self.steps_in("evals") if s > step):
                files.remove(self.at("evals", later))
        for name, rows in logs.items():
            with files.replacing(self.path / name) as partial:
                jsonl.append(partial, [row for row in rows if row["step"] <= step])

    def newest_model(self) -> tuple[Path, int]:
        exported = self.manifest().get("model_step", -1) if (self.path / "model").is_dir() else -1
        if exported >= max(self.steps_in("checkpoints"), default=0):
            return self.path / "model", exported
        if step := self.newest_intact():
            return self.at("checkpoints", step), step
        raise UserError(f"{self.path} has saved no model yet; wait for its first checkpoint")


def weights_of(model: str) -> str:
    """What `--model` stands for: of a run, its newest model."""
    return str(Run(Path(model)).newest_model()[0]) if Run(Path(model)).kind == "run" else model
