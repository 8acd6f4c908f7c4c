import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GRADERS = Path(__file__).with_name("graders.py")
ALPHABET = "0123456789+-x?{}\n Whatis"
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")), reason="it needs a C++ compiler on Linux"
)


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the public data file ../shared/{name} is not beside this checkout")
    return path


def loopback_only(*options):
    """What to put before a command so that it reaches no other address. `options` are further ones of unshare."""
    isolated = ["unshare", "-rn", *options, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace with loopback alone cannot be made here (it needs unshare and ip)")
    return isolated


def run_with_vllm(module, folder):
    """Run a module that starts real vLLM, and return what it printed."""
    if not os.environ.get("CURVERL_VLLM_PYTHON"):
        pytest.skip("CURVERL_VLLM_PYTHON does not name a Python that has vLLM")
    # With its own process ids, the server cannot outlive the test.
    command = [*loopback_only("-pf", "--kill-child", "--mount-proc"), sys.executable, "-m", module, str(folder)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(settings):
    return [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in settings.items()]


def weights(folder):
    from safetensors.torch import load_file

    return load_file(Path(folder) / "model" / "model.safetensors")


def same_weights(one, other, tolerance=0.0):
    ours, theirs = weights(one), weights(other)
    return all((ours[name] - theirs[name]).abs().max() <= tolerance for name in ours)


def metrics(folder):
    return read_lines(Path(folder) / "metrics.jsonl")


def untimed(folder):
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in metrics(folder)]


def start(*arguments, processes=1):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, *(launcher if processes > 1 else []), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def free_port():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def line_count(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0
