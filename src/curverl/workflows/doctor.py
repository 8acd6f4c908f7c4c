"""`curverl doctor`: whether this installation can train, and whether the plug-ins work."""

import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from curverl.integrations import SUPPORTED, is_supported

# Each runs in a process of its own, so that a broken library cannot take the report down with it.
_TORCH = (
    "import torch; print(torch.cuda.device_count(), 'GPUs' if torch.cuda.is_available() else 'GPUs, "
    "so training runs on the CPU')"
)
_TRL = "import curverl.integrations.trl; print('CurveRLTrainer imports')"
_VERL = """
import sys, verl
loaded = "curverl.integrations.verl.plugin" in sys.modules
import curverl.integrations.verl.plugin as plugin  # Raises what verl swallowed.
if not loaded:
    sys.exit("verl did not load the plug-in; unset VERL_USE_EXTERNAL_PLUGINS, or install curverl with pip")
print(plugin.status())
"""


class Finding(NamedTuple):
    subject: str
    is_problem: bool
    text: str


def examine() -> Iterator[Finding]:
    yield Finding("curverl", False, f"{version('curverl')} on Python {sys.version.split()[0]}")
    for library, check in ("torch", _TORCH), ("trl", _TRL), ("verl", _VERL):
        try:
            installed = version(library)
        except PackageNotFoundError:
            yield Finding(library, library == "torch", "not installed")
            continue
        result = subprocess.run([sys.executable, "-P", "-c", check], capture_output=True, text=True)
        said = (result.stderr if result.returncode else result.stdout).strip().splitlines() or ["its import crashed"]
        unsupported = library in SUPPORTED and not is_supported(library)
        if library in SUPPORTED:
            installed += f", not supported (install {SUPPORTED[library]}.x)" if unsupported else ", supported"
        yield Finding(library, bool(result.returncode) or unsupported, f"{installed}; {said[-1]}")
