import gc
import logging
import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from tests.helpers import ALPHABET, GRADERS

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.register_profile("fuzz", deadline=None, max_examples=20_000)
    settings.load_profile("quick")

# verl has an environment of its own, in which `scripts/test` runs its tests.
collect_ignore = [] if find_spec("verl") else ["integrations/verl"]


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Collection has imported torch and transformers, whose objects each garbage collection would walk again."""
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton lists what is still alive at exit.


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""
    from curverl.cli.main import main

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    yield run
    logging.getLogger("curverl").handlers.clear()
    logging.getLogger("curverl").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"), alphabet=ALPHABET)


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """A quick run, whose grader rewards a response that starts with a low digit."""
    return {
        "model": tiny_model, "data": "arithmetic", "limit": 10, "out": str(tmp_path / "run"), "instruction": "",
        "grader": f"{GRADERS}:low_digit", "grader_workers": 1, "steps": 4, "prompts": 4, "max_new_tokens": 4,
        "lr": 1e-2, "precision": "fp32", "device": "cpu",
    }  # fmt: skip


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the charts takes longer than a tiny run."""
    monkeypatch.setattr("curverl.report.page.write_report", lambda *_: None)
