import pytest
import torch

from benchmarks import tiny
from benchmarks.equivalence import engine_for, gradient_gap, sampler_gap
from curverl.engine import engine as engine_module
from curverl.engine import head


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("budget", [4096, 45, 8])
def test_the_gradient_equals_the_plain_padded_one_under_any_budget(family, budget):
    assert gradient_gap(engine_for(family, train_budget=budget)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("terms", [{"kl": 0.7}, {"entropy_bonus": 0.7}])
def test_kl_and_entropy_follow_their_formulas(family, terms):
    assert gradient_gap(engine_for(family), **terms) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("budget", [4096, 8])
def test_lora_is_on_the_fast_path(family, budget):
    engine = engine_for(family, lora_rank=2, train_budget=budget)
    assert engine.is_fast
    assert gradient_gap(engine) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_long_completion_is_right_across_blocks_and_chunks(family, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 10_000)
    assert gradient_gap(engine_for(family), longest=700) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
@pytest.mark.parametrize("budget", [4096, 8])
def test_bf16_arithmetic_is_close_and_keeps_fp32_weights(family, budget):
    engine = engine_for(family, precision="bf16", train_budget=budget)
    assert 1e-4 < gradient_gap(engine) < 0.1
    assert {parameter.dtype for parameter in engine.model.parameters()} == {torch.float32}


def test_lora_in_bf16_is_close():
    assert 1e-4 < gradient_gap(engine_for("qwen3", precision="bf16", lora_rank=2)) < 0.1


def test_out_of_memory_retries_smaller_without_counting_anything_twice(monkeypatch, caplog):
    engine, real = engine_for("llama"), engine_module.shared_prompt_pass

    def greedy(*arguments):
        result = real(*arguments)
        if arguments[-1] > 50:
            torch.empty(1 << 50)
        return result

    monkeypatch.setattr(engine_module, "shared_prompt_pass", greedy)
    assert gradient_gap(engine) < 1e-4
    assert f"--train-budget {engine.train_budget}" in caplog.text


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_the_kernels_for_large_weights_give_the_same(monkeypatch, precision, tolerance):
    monkeypatch.setattr("curverl.engine.kernels._WORTH_ONEDNN", 0)
    monkeypatch.setattr("curverl.engine.kernels._CAST_AT_ONCE", 500)
    engine = engine_for("qwen3", precision=precision)
    assert engine.is_fast
    assert max(gradient_gap(engine), sampler_gap(engine)) < tolerance
