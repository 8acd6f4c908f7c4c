import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def test_training_through_real_vllm(tmp_path):
    """vLLM contacts outside addresses, so it runs where there are none, and the trainer with it."""
    if not os.environ.get("CURVERL_VLLM_PYTHON"):
        pytest.skip("CURVERL_VLLM_PYTHON does not name a Python that has vLLM")
    # With its own process ids, the server cannot outlive the test.
    isolated = ["unshare", "-rnpf", "--kill-child", "--mount-proc", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace with loopback alone cannot be made here (it needs unshare and ip)")
    command = [*isolated, sys.executable, "-m", "tests.rollouts.in_vllm", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-6000:]
    assert "checked: LoRA, full, a missed tensor, a death" in result.stdout
