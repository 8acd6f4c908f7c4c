"""`python -m benchmarks.gpu`, as far as a CPU goes."""

import os
import time
from argparse import Namespace

from benchmarks.gpu import runner
from tests.helpers import ROOT, finish, start

# Our dependencies and theirs, but for what torch and transformers bring.
ABSENT = "pydantic peft psutil rich tomli_w datasets math_verify matplotlib pyarrow scipy wrapt accelerate trl pytest"


def test_a_rehearsal_needs_only_torch_and_transformers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "src")]))
    out = finish(start("-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path / "results"))
    assert out == (tmp_path / "results").read_text()
    skipped = [line[9:].partition(":")[0] for line in out.splitlines() if not line.startswith("ok")]
    assert skipped == ["a burst", "LoRA", "train, resume and evaluate", "TRL without vLLM"]
    assert "GB/s" in out and "as fast a token" in out


def mishaps(options):
    def wrong():
        raise AssertionError("too far")

    return [
        ("first", lambda: vars(options).setdefault("figure", "7")),
        ("wrong", wrong),
        ("broken", lambda: 1 / 0),
        ("crash", lambda: os._exit(3)),
        ("hang", lambda: time.sleep(600)),
        ("last", lambda: f"{options.figure} after {len(options.path.read_text().splitlines())} lines"),
    ]


def test_a_stage_that_fails_crashes_or_hangs_does_not_hide_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_SHARE", 0.01)
    path = tmp_path / "results"
    assert not runner.run("tests.test_gpu_command:mishaps", Namespace(path=path), path, 200)
    assert [line.rpartition(" [")[0] for line in path.read_text().splitlines()] == [
        "ok       first: 7",
        "FAILED   wrong: AssertionError: too far",
        "FAILED   broken: ZeroDivisionError: division by zero",
        "FAILED   crash: its process ended with code 3",
        "FAILED   hang: it ran out of time",
        "ok       last: 7 after 5 lines",
    ]
