"""Real llama.cpp against the local engine, on the same weights."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import curverl
from tests.helpers import free_port, read_lines, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def llama_cpp(tmp_path):
    if not (binary := os.environ.get("CURVERL_LLAMA_SERVER")):
        pytest.skip("CURVERL_LLAMA_SERVER does not name llama.cpp's llama-server")
    pytest.importorskip("gguf")
    from huggingface_hub import snapshot_download

    from tests.support.to_gguf import convert

    file = convert(Path(snapshot_download(MODEL, allow_patterns=["*config.json", "tok*", "model.*"])), tmp_path / "m")
    url = f"http://127.0.0.1:{(port := free_port())}"

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    options = ["-m", file, "--host", "127.0.0.1", "--port", str(port), "-c", "512", "-t", "1", "--offline"]
    with subprocess.Popen([binary, *options, "--log-disable"]) as process:
        try:
            wait_for(is_up, process)
            yield url
        finally:
            process.kill()
            file.unlink()


def test_llama_cpp_scores_as_the_local_engine_does(llama_cpp, tmp_path):
    rows = [{"problem": f"What is {a} + {b}?", "answer": a + b} for a in range(1, 5) for b in range(6)]
    sums = {
        "model": MODEL, "data": rows, "instruction": "", "response_prefix": "Answer: ", "answer_format": "line",
        "stop": ".", "max_new_tokens": 2,
    }  # fmt: skip

    def both(name, **settings):
        ways = {"served": {"endpoint": llama_cpp}, "local": {"precision": "fp32", "device": "cpu"}}
        for way, own in ways.items():
            scores = curverl.evaluate(sums | settings | own, out=(out := tmp_path / f"{name}-{way}"))
            rows = read_lines(out / "samples.jsonl")
            yield scores, sorted((row["problem_id"], row["completion"], row["truncated"]) for row in rows)

    (_, served), (_, local) = both("greedy", temperature=0, samples=1, limit=8, repetition_penalty=1.1)
    assert served == local

    (served, _), (local, _) = both("sampled", samples=8)
    for name in "pass@1", "pass@8":
        print(name, "served", served[name], "local", local[name])
        assert local[name]["low"] < served[name]["value"] < local[name]["high"]
        assert served[name]["low"] < local[name]["value"] < served[name]["high"]
    assert 0.1 < served["pass@1"]["value"] < served["pass@8"]["value"]
