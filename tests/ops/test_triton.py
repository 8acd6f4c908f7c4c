"""The GPU's decoding kernel, as far as a CPU can take it."""

import pytest

from tests.helpers import finish, start

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")

INTERPRETED = """
from tests.support.equivalence import engine_for, sample
from curverl.ops import decode_cuda
from curverl.rollouts.local import scheduler
from curverl.rollouts.engine import SamplingParams, Request

requests = [Request(list(range(5, 5 + n)), (n,), [0]) for n in (1, 20)]
for family, changes in ("qwen3", {"head_dim": 24, "num_attention_heads": 6}), ("gemma2", {}):
    engine, usual = engine_for(family, changes=changes), scheduler._attention_for
    expected = sample(engine, SamplingParams(9), requests)
    scheduler._attention_for, decode_cuda._TILE_BYTES = lambda _: decode_cuda.attention, 0
    for ours, theirs in zip(sample(engine, SamplingParams(9), requests), expected, strict=True):
        print(max(abs(a - b) for a, b in zip(ours.logprobs, theirs.logprobs, strict=True)))
    scheduler._attention_for = usual
"""


def test_interpreted_it_equals_the_cpus_attention(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads this as it is imported.
    gaps = [float(line) for line in finish(start("-c", INTERPRETED)).split()]
    assert len(gaps) == 4
    assert 0 < max(gaps) < 1e-4


@pytest.mark.parametrize(("dtype", "cap", "window"), [("bf16", 0, 0), ("fp32", 50.0, 4096)])
def test_it_compiles_for_an_a100(dtype, cap, window, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from curverl.ops.decode_cuda import _attend

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = (0.1, cap, window, 2, 128, 128, 16, 128, 128, 32)
    types = [f"*{dtype}"] * 8 + ["*i64"] * 3 + ["i32"] * 2 + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(
        _attend,
        dict(zip(_attend.arg_names, types, strict=True)),
        dict(zip(_attend.arg_names[-len(constants) :], constants, strict=True)),
    )
    assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]
