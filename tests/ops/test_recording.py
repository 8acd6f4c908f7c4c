"""A recorded decoding pass on a CPU, against the same pass run anew each time."""

import shutil

import pytest
import torch

from curverl.ops import private
from curverl.ops.native import recording
from curverl.ops.native.recording import Recorder
from curverl.rollouts.engine import GroupRequest, SamplingParams
from tests.support.equivalence import engine_for, sample

# Rollouts end one by one, the first few draws of a group are alike, and 19 rows are padded to 20.
REQUESTS = [
    GroupRequest(list(range(5, 5 + length)), (slot,), range(rows))
    for slot, (length, rows) in enumerate([(34, 9), (3, 10)])
]
EXPERTS = ["qwen3_moe", "lfm2_moe"]


@pytest.fixture
def repeats(monkeypatch):
    """The inputs of each call that was repeated from a recording."""
    repeated = []
    real = recording._Recording.repeat
    monkeypatch.setattr(
        recording._Recording, "repeat", lambda self, inputs: repeated.append(inputs) or real(self, inputs)
    )
    return repeated


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("family", "precision", "lora_rank"),
    [
        ("llama", "bf16", 0),
        ("qwen3", "fp32", 4),
        *[
            (family, "fp32", 0)
            for family in ["qwen3_5_text", "lfm2", "granitemoehybrid", "nemotron_h", "gemma3_text", *EXPERTS]
        ],
    ],
)
def test_recorded_passes_draw_the_same_rollouts(family, precision, lora_rank, repeats, monkeypatch):
    engine = engine_for(family, precision=precision, lora_rank=lora_rank, compile="on")
    assert engine.network.backend.is_native
    both = [SamplingParams(40, temperature=1.0), SamplingParams(20, temperature=0.0)]
    recorded = [rollout for params in both for rollout in sample(engine, params, REQUESTS)]
    if family not in EXPERTS:
        assert {len(inputs) for inputs in repeats} == {1, 3}  # without and with rows that are the same so far

    monkeypatch.setattr(Recorder, "run", lambda _, function, *inputs: function(*inputs))
    monkeypatch.setattr(Recorder, "padded_rows", lambda _, rows: rows)
    unrecorded = [rollout for params in both for rollout in sample(engine, params, REQUESTS)]
    for ours, plain in zip(recorded, unrecorded, strict=True):
        assert ours.tokens == plain.tokens
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-5)


def results_of(function, calls=9):
    recorder = Recorder()
    return [recorder.run(function, torch.tensor([step, 5.0])).tolist() for step in range(calls)]


def test_each_call_changes_a_state_exactly_once(repeats):
    total = torch.zeros(2)
    assert results_of(lambda x: (total.add_(x) * 2)[:1]) == [[step * (step + 1)] for step in range(9)]
    assert repeats


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x.tolist()[0], lambda x: x if x[0] > 6 else -x, lambda x: x[x > 6], lambda x: x + x.numpy().sum()],
)
def test_a_function_that_reads_values_is_not_recorded(function, repeats):
    assert results_of(function) == [function(torch.tensor([step, 5.0])).tolist() for step in range(9)]
    assert not repeats


def test_a_pass_that_would_hold_much_memory_is_not_recorded(repeats, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_BYTES", 100)
    assert results_of(lambda x: x.repeat(100).sum()) == [100 * (step + 5) for step in range(9)]
    assert not repeats


def test_a_torch_without_dispatch_modes_runs_each_pass_anew(repeats, monkeypatch, caplog):
    monkeypatch.setattr(private, "DISPATCH_MODE", "torch.utils._moved_elsewhere:TorchDispatchMode")
    assert results_of(lambda x: x.sum()) == [step + 5 for step in range(9)]
    assert not repeats
    assert "so a plain path is taken" in caplog.text
