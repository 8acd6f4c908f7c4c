"""An output folder: whose it is, who is writing to it, and what it was started with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from curverl import files, jsonl
from curverl.errors import UserError, excerpt
from curverl.settings import Settings, flag, read_recipe

# For each kind of folder, the version of each format in it.
FORMATS = {
    "run": {"config": 1, "metrics": 1, "completions": 1, "checkpoint": 1, "kernel": 1},
    "evaluation": {"config": 1, "samples": 1, "scores": 1},
    "comparison": {"comparison": 1},
}
_LOCK = ".lock"


@dataclass(frozen=True)
class Folder:
    path: Path

    def manifest(self) -> dict[str, Any]:
        """Empty unless the folder is ours."""
        file = self.path / "manifest.json"
        manifest = jsonl.read_json(file) if file.is_file() else None
        if not isinstance(manifest, dict) or str(manifest.get("curverl")) not in FORMATS:
            return {}
        known, stored = FORMATS[manifest["curverl"]], manifest.get("formats")
        if not isinstance(stored, dict):
            raise UserError(f"{file} is damaged: it lists no formats; restore it from a copy")
        for name, version in stored.items():
            if version != known.get(name):
                raise UserError(
                    f"{self.path} has {name} format {version}, which this release cannot read; upgrade curverl"
                )
        return manifest

    @property
    def kind(self) -> str | None:
        return self.manifest().get("curverl")

    def note(self, **facts: Any) -> None:
        files.write_json(self.path / "manifest.json", self.manifest() | facts)

    def check_free(self, kind: str) -> None:
        """Refuse a folder that is not empty and not one of ours of this kind. Writes nothing."""
        with files.writing(self.path):
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        others = set(names) - {_LOCK, ".DS_Store", files.partial_of(Path("manifest.json")).name}
        if others and self.kind != kind:
            holds = (
                f"holds a curverl {self.kind}" if self.kind else f"holds other files, such as {excerpt(min(others))}"
            )
            raise UserError(f"{self.path} {holds}; give --out a new or empty folder")

    @contextmanager
    def claimed(self, kind: str) -> Iterator[None]:
        self.check_free(kind)
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            with files.writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    lock.acquire()
                except Timeout:
                    raise UserError(
                        f"{self.path} is in use by another curverl; wait for it, or give another --out"
                    ) from None
            self.note(curverl=kind, formats=FORMATS[kind])
            yield
        finally:
            lock.release()

    def config(self) -> dict[str, Any]:
        file = self.path / "config.toml"
        return read_recipe(file) if file.exists() else {}

    def write_config(self, config: Settings) -> None:
        files.write_text(self.path / "config.toml", tomli_w.dumps(config.model_dump(mode="json", exclude_none=True)))

    def refuse_changes(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changes = [
            f"  {flag(key)} was {_shown(before[key])} and is now {_shown(value)}"
            for key, value in now.items()
            if key in before and before[key] != value
        ]
        if changes:
            raise UserError(
                "\n".join(
                    [
                        f"{self.path} was started with other settings:",
                        *changes,
                        "Restore them to go on, or give another --out.",
                    ]
                )
            )


def _shown(value: object) -> str:
    return "unset" if value is None else excerpt(value, 200) if isinstance(value, str) else str(value)
