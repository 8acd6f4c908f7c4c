"""The command that starts Python with nothing of the user's in sight."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from curverl.errors import UserError
from curverl.grading.sandbox.limits import DISK_BYTES

SCRATCH = ["/tmp", "/dev/shm"]
_PACKAGE = Path(__file__).parents[2]
# Not all of /usr, nor all of Python's prefix: projects are kept in /usr/src, and a prefix can be a home folder.
_SYSTEM = (
    "/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo",
    "/etc/alternatives", "/etc/ld.so.cache",
)  # fmt: skip
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONUTF8": "1", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1",
}  # fmt: skip


def python_command(isolated: bool) -> tuple[list[str], dict[str, str]]:
    """A command for Python, in bubblewrap if `isolated`, and its whole environment."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    installed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages")) and os.path.isdir(path)]
    command = [python, "-S", "-P", "-B"]
    if not isolated:
        return command, _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(_PACKAGE.parent), *installed])}
    options = ["--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    options += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in SCRATCH:  # Room past the limit, so that passing it is seen.
        options += ["--size", str(2 * DISK_BYTES), "--tmpfs", folder]
    libraries = [f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib")]
    for path in dict.fromkeys([*_SYSTEM, *libraries, *map(os.path.realpath, libraries), python]):
        options += ["--ro-bind-try", path, path]
    places = [f"/packages/{number}" for number in range(len(installed) + 1)]
    for path, place in zip([str(_PACKAGE), *installed], [f"{places[0]}/curverl", *places[1:]], strict=True):
        options += ["--ro-bind", path, place]
    options += ["--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", SCRATCH[0]]
    environment = _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(places)}
    return [shutil.which("bwrap") or "bwrap", *options, *command], environment


def obstacle() -> str | None:
    """Why no sandbox can be had here, or None if one can."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    command, environment = python_command(isolated=True)
    try:
        trial = subprocess.run([*command, "-c", ""], env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        return f"bubblewrap did not start ({error})"
    said = trial.stderr.decode(errors="replace").strip().partition("\n")[0][:300]
    return f"bubblewrap did not start ({said or f'exit status {trial.returncode}'})" if trial.returncode else None


def refusal(reason: str) -> UserError:
    return UserError(
        f"grading runs the model's code, which needs a sandbox, but {reason}. Install bubblewrap 0.7 or later "
        "(`apt install bubblewrap`, or `conda install -c conda-forge bubblewrap`) and allow user namespaces. In a "
        "container that forbids them, --no-sandbox lets the code run with your own rights"
    )
