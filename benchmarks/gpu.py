"""The equivalence checks and the step benchmark on a GPU. Needs torch and transformers, and no network.

PYTHONPATH=src python -m benchmarks.gpu              a Qwen3-1.7B-shaped model with random weights
PYTHONPATH=src python -m benchmarks.gpu --rehearse   the same code on a tiny model, on any device
"""

import argparse
import gc
from importlib.util import find_spec

import torch

from benchmarks.common import timed
from curverl.learner.batch import Completion, Objective, Sequences
from curverl.learner.loss import PolicyGradient
from curverl.learner.passes import Passes
from curverl.models.adapters import new_adapter
from curverl.models.hardware import choose_budgets
from curverl.models.network import Network
from curverl.rollouts.engine import Request, SamplingParams
from curverl.rollouts.local.engine import LocalEngine
from tests.support import plain, tiny
from tests.support.equivalence import engine_for, gradient_gap, passes_for, sample, sampler_gap

QWEN3_1_7B = {
    "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
ROLLOUTS = 8


def check_equivalence(device):
    for family in "llama", "qwen3", "gpt2", "gemma2":
        for precision, tolerance in ("fp32", 1e-3), ("bf16", 0.15):
            engine, passes = engine_for(family, device, precision), passes_for(family, device, precision)
            gaps = (
                sampler_gap(engine),
                gradient_gap(passes),
                gradient_gap(passes_for(family, device, precision, budget=8)),
            )
            print(
                f"{family} in {precision}: sampler {gaps[0]:.1e}, gradient {gaps[1]:.1e}, "
                f"with recomputation {gaps[2]:.1e}"
            )
            assert engine.is_fast and passes.is_fast
            assert max(gaps) < tolerance


def our_step(engine, passes, prompts, new_tokens):
    """Pauses after sampling."""
    rollouts = sample(
        engine,
        SamplingParams(new_tokens),
        [Request(prompt, (slot,), range(ROLLOUTS)) for slot, prompt in enumerate(prompts)],
    )
    yield (tokens := sum(len(rollout.tokens) for rollout in rollouts))
    groups = [Sequences(prompt, []) for prompt in prompts]
    for rollout in rollouts:
        groups[rollout.request].completions.append(Completion(rollout.tokens, rollout.index % 2 - 0.5, 1))
    passes.run(groups, 1.0, Objective(PolicyGradient(), tokens))


def plain_step(engine, passes, prompts, new_tokens):
    rows = [prompt for prompt in prompts for _ in range(ROLLOUTS)]
    with engine.network.autocast():
        completions = plain.generate(engine.network.policy, rows, new_tokens, do_sample=True, top_k=0)
    yield (tokens := sum(map(len, completions)))
    pairs = list(zip(rows, completions, strict=True))
    for start in range(0, len(pairs), ROLLOUTS):
        with engine.network.autocast():
            logprobs = plain.padded_logprobs(engine.network.policy, pairs[start : start + ROLLOUTS])
        (-sum((index % 2 - 0.5) * logp.sum() for index, (logp, _) in enumerate(logprobs)) / tokens).backward()


def seconds_a_token(step, engine, passes, adamw, prompts, new_tokens):
    on_gpu = torch.cuda.is_available()

    def finish(running):
        next(running, None)
        torch.nn.utils.clip_grad_norm_(engine.network.policy.parameters(), 0.3)
        adamw.step()
        adamw.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()

    def whole(length):
        running = step(engine, passes, prompts, length)
        return *timed(lambda: next(running)), timed(lambda: finish(running))[0]

    whole(min(new_tokens, 32))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    sampling, tokens, gradient = whole(new_tokens)
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    print(f"{step.__name__}: {tokens} tokens, sampling {sampling:.2f} s, the rest {gradient:.2f} s{memory}", flush=True)
    return (sampling + gradient) / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--baselines", default="plain,trl", help="which of them to run")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.rehearse:
        parser.error("PyTorch sees no GPU; --rehearse runs this code on the CPU")
    count, new_tokens = (2, 8) if options.rehearse else (options.prompts, options.new_tokens)
    print(torch.cuda.get_device_name() if device == "cuda" else device, f"{count} x {ROLLOUTS} x {new_tokens}")
    check_equivalence(device)
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT)
    chats = [[{"role": "user", "content": f"{n} " + "x" * 200}] for n in range(count)]
    prompts = [
        tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        for chat in chats
    ]

    def new_model():
        with torch.device(device):
            return tiny.model("qwen3", **({} if options.rehearse else QWEN3_1_7B))

    model = new_model()
    if options.lora_rank:
        model = new_adapter(model.bfloat16(), "base", options.lora_rank, 2 * options.lora_rank, 0)
    network = Network(model, tokenizer, torch.bfloat16)
    sample_budget, train_budget = choose_budgets(network)
    engine, passes = LocalEngine(network, sample_budget), Passes(network, train_budget)
    adamw = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    assert engine.is_fast and passes.is_fast
    ours = seconds_a_token(our_step, engine, passes, adamw, prompts, new_tokens)
    if "plain" in options.baselines:
        theirs = seconds_a_token(plain_step, engine, passes, adamw, prompts, new_tokens)
        print(f"{theirs / ours:.2f}x generate and a padded backward pass", flush=True)
    if "trl" in options.baselines and find_spec("trl"):
        from benchmarks.trl_step import trl_step

        del model, network, engine, passes, adamw
        gc.collect()
        trl = trl_step(
            new_model(), chats, rollouts=ROLLOUTS, new_tokens=new_tokens, precision="bf16",
            lora_rank=options.lora_rank, tokenizer=tokenizer,
        )  # fmt: skip
        print(f"{trl['seconds'] / trl['tokens'] / ours:.2f}x TRL without vLLM, which took {trl['seconds']:.2f} s")


if __name__ == "__main__":
    main()
