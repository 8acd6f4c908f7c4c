"""Building the kernels for this machine, once, and calling them."""

import ctypes
import hashlib
import os
import shlex
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16)

_SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=c++17", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp",
    "-fPIC", "-fvisibility=hidden",
)  # fmt: skip


def obstacle(dtype: torch.dtype) -> str | None:
    """Why the kernels for `dtype` cannot be had, or None once they are loaded."""
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(_library, {torch.float32, dtype}))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"status {error.returncode}"]
        said = next((line for line in lines if "error" in line), lines[0])
        return f"{error.cmd[0]} cannot build the kernels ({said}); name a C++17 compiler with OpenMP in CXX"
    except OSError as error:
        if error.filename == _compiler()[0]:
            return f"there is no C++ compiler named {error.filename} (install g++, or name one in CXX)"
        return f"the kernels cannot be kept in {_folder()} ({error.strerror or error}); set XDG_CACHE_HOME elsewhere"
    return None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | tuple[int, ...] | float | None) -> None:
    """Run a kernel on torch's threads. It trusts the tensors' shapes, strides and types."""
    kernel = getattr(_library(dtype), name)
    kernel.restype = ctypes.c_bool
    if kernel(ctypes.c_int64(torch.get_num_threads()), *map(_argument, arguments)):
        raise MemoryError


@cache
def ask(question: str, dtype: torch.dtype) -> bool:
    """What one of the kernels' predicates says of this CPU."""
    return bool(ctypes.CFUNCTYPE(ctypes.c_bool)((question, _library(dtype)))())


def _argument(value: Tensor | tuple[int, ...] | float | None) -> object:
    if value is None or isinstance(value, int):
        return ctypes.c_int64(value or 0)
    if isinstance(value, tuple):
        return struct.pack(f"{len(value)}q", *value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_void_p(value.data_ptr())


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "curverl"


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL:
    def run(*arguments: str | Path) -> str:
        command = [*_compiler(), *_FLAGS, f"-DIS_BF16={int(dtype == torch.bfloat16)}", *arguments]
        return subprocess.run(command, input="", capture_output=True, check=True, text=True, errors="replace").stdout

    sources = sorted(_SOURCES.glob("*.cpp"))
    # The macros name the compiler's version and this CPU's instructions, so machines can share a home folder.
    macros = sorted(run("-x", "c++", "-E", "-dM", "-").splitlines())
    texts = [path.read_text() for path in (*sources, _SOURCES / "vectors.h")]
    path = _folder() / f"kernels-{hashlib.sha256(repr((_FLAGS, macros, texts)).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:  # Several processes may build at once.
            run("-shared", *sources, "-o", built := Path(scratch) / path.name)
            built.replace(path)
    return ctypes.CDLL(str(path))
