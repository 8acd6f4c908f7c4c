"""Loading the `FILE.py:NAME` that a user names as a grader, rule or distortion."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from curverl.errors import UserError, describe, suggest


def is_reference(spec: object) -> bool:
    return isinstance(spec, str) and ".py:" in spec


def absolute(spec: str) -> str:
    """The same reference from any working directory. Built-in names pass through."""
    file, _, name = spec.rpartition(":")
    return f"{Path(file).resolve()}:{name}" if is_reference(spec) else spec


def load(spec: str) -> Any:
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
