"""Where a CPU step's time goes, by response length: one decoding step midway, and the gradient of one group."""

from collections import Counter

import torch
from torch.profiler import profile

from benchmarks.common import MODEL, machine
from curverl.learner.batch import Completion, Objective, Sequences
from curverl.learner.loss import PolicyGradient
from curverl.learner.passes import Passes
from curverl.models import patches
from curverl.models.hardware import DTYPES, choose_budgets, choose_precision
from curverl.models.loading import load_model, load_tokenizer
from curverl.models.network import Network
from curverl.rollouts.engine import Request, SamplingParams
from curverl.rollouts.local.rows import LENGTH, TOKEN
from curverl.rollouts.local.scheduler import Batch, Scheduler
from curverl.rollouts.stopping import StopCriteria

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


def decoding(network, length):
    requests = [Request(range(100 + slot, 100 + slot + PROMPT_TOKENS), (slot,), range(8)) for slot in range(8)]
    batch = Batch(Scheduler(network, StopCriteria.of(network), 1 << 20), requests, SamplingParams(length // 2 + 9))
    with (
        network.own_attention(),
        patches.applied(patches.frozen_linears(network, 64), patches.lean_norms(network)),
        torch.inference_mode(),
    ):
        batch.schedule()
        batch.rows[LENGTH][:], batch.rows[TOKEN][:] = length // 2, range(500, 564)
        batch.schedule()
        return shares(lambda: [batch.decoder.burst() for _ in range(4)])


def gradient(passes, length):
    completions = [Completion(range(1000 + n, 1000 + n + length), 0.5, 1) for n in range(min(8, 1200 // length))]
    return shares(
        lambda: passes.run([Sequences(range(PROMPT_TOKENS), completions)], 1.0, Objective(PolicyGradient(), 1))
    )


if __name__ == "__main__":
    cpu = torch.device("cpu")
    network = Network(
        load_model(MODEL, torch.float32, cpu, False),
        load_tokenizer(MODEL, False)[0],
        DTYPES[choose_precision("auto", cpu)],
    )
    passes = Passes(network, choose_budgets(network)[1])
    print(machine())
    for length in 16, 192, 1024:
        print(
            f"{length:5} tokens. Decoding: {decoding(network, length)}. Gradient: {gradient(passes, length)}",
            flush=True,
        )
