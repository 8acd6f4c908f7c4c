"""Loading the `FILE.py:NAME` that a user names as a grader, rule or distortion."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from curverl.errors import UserError, describe, suggest


def is_reference(spec: object) -> bool:
    """Whether `spec` is a `FILE.py:NAME`."""
    return isinstance(spec, str) and ".py:" in spec


def absolute(spec: str) -> str:
    """The same reference from any working directory. Built-in names pass through."""
    file, _, name = spec.rpartition(":")
    return f"{Path(file).resolve()}:{name}" if is_reference(spec) else spec


def file_of(spec: str) -> Path:
    return Path(spec.rpartition(":")[0])


def fingerprint(spec: str) -> str:
    """Of the name, the file and the neighbours that it imports, wherever they stand. Built-in names pass through."""
    if not is_reference(spec):
        return spec
    digest, found = hashlib.sha256(spec.rpartition(":")[2].encode()), [file_of(spec)]
    for file in found:  # It grows.
        with suppress(OSError, SyntaxError, ValueError):  # `load` reports these.
            digest.update(source := file.read_bytes())
            found += sorted(set(_neighbours(ast.parse(source), found[0].parent)).difference(found))
    return digest.hexdigest()[:16]


def _neighbours(module: ast.Module, folder: Path) -> Iterator[Path]:
    """A package counts whole, which covers its relative imports."""
    for node in ast.walk(module):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        for top in (name.partition(".")[0] for name in names):
            yield from [*folder.glob(f"{top}.py"), *folder.glob(f"{top}/**/*.py")]


def load(spec: str) -> Any:
    """Run the file of a `FILE.py:NAME`, and return what it names."""
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise UserError(f"{file}: no such file (from {spec!r}, which should be FILE.py:NAME)")
    module = ModuleType(f"curverl_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours.
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"{file} failed to load: {describe(error)}") from error
    if not hasattr(module, name):
        public = (key for key in vars(module) if not key.startswith("_"))
        raise UserError(f"{file} defines no {name!r}; {suggest(name, public)}")
    return getattr(module, name)
