"""Where a CPU step's time goes, by response length: one decoding step midway, and the gradient of one group."""

from collections import Counter

import torch
from torch.profiler import profile

from benchmarks.common import MODEL, machine
from curverl.engine.engine import Engine
from curverl.engine.hardware import choose_precision
from curverl.engine.kernels import frozen_linears, lean_norms
from curverl.engine.loading import load_model, load_tokenizer
from curverl.engine.objective import Branches, Completion, Objective
from curverl.engine.rollouts import Decoding, Request
from curverl.engine.sampler import SharedPromptSampler, _Batch

PROMPT_TOKENS = 110
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
ATTENTION = ("attention", "aten::bmm", "aten::_softmax", "embedding_bag")


def shares(work):
    work()
    with profile() as profiler:
        work()
    spent = Counter()
    for event in profiler.key_averages():
        kind = "attention" if any(name in event.key for name in ATTENTION) else "rest"
        spent["products" if event.key in PRODUCTS else kind] += event.self_cpu_time_total
    return ", ".join(f"{name} {spent[name] / spent.total():.0%}" for name in ("products", "attention", "rest"))


def decoding(engine, length):
    requests = [Request(range(100 + slot, 100 + slot + PROMPT_TOKENS), (slot,), range(8)) for slot in range(8)]
    batch = _Batch(SharedPromptSampler(engine.network, engine.endings, 1 << 20), requests, Decoding(length // 2 + 9))
    with (
        engine.network.own_attention(),
        frozen_linears(engine.network, 64),
        lean_norms(engine.network),
        torch.inference_mode(),
    ):
        batch.admit()
        for number, row in enumerate(batch.rows):
            row.rollout.tokens += [500 + number] * (length // 2)
        return shares(lambda: [batch._burst(batch.rows, batch._standing(batch.rows)) for _ in range(4)])


def gradient(engine, length):
    completions = [Completion(range(1000 + n, 1000 + n + length), 0.5, 1) for n in range(min(8, 1200 // length))]
    return shares(lambda: engine.run([Branches(range(PROMPT_TOKENS), completions)], 1.0, Objective(1)))


if __name__ == "__main__":
    cpu = torch.device("cpu")
    engine = Engine(
        load_model(MODEL, torch.float32, cpu, False), load_tokenizer(MODEL, False)[0], choose_precision("auto", cpu)
    )
    print(machine())
    for length in 16, 192, 1024:
        print(
            f"{length:5} tokens. Decoding: {decoding(engine, length)}. Gradient: {gradient(engine, length)}", flush=True
        )
