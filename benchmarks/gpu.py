"""The equivalence checks and the step benchmark on a GPU. Needs torch and transformers, and no network.

PYTHONPATH=src python -m benchmarks.gpu              a Qwen3-1.7B-shaped model with random weights
PYTHONPATH=src python -m benchmarks.gpu --rehearse   the same code on a tiny model, on any device
"""

import argparse
import tempfile
from importlib.util import find_spec

import torch

from benchmarks import plain, tiny
from benchmarks.common import timed
from benchmarks.equivalence import engine_for, gradient_gap, sample, sampler_gap
from curverl.engine.engine import Engine
from curverl.engine.objective import Branches, Completion, Objective
from curverl.engine.rollouts import Decoding, Request

QWEN3_1_7B = {
    "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
ROLLOUTS = 8


def check_equivalence(device):
    for family in "llama", "qwen3", "gpt2", "gemma2":
        for precision, tolerance in ("fp32", 1e-3), ("bf16", 0.15):
            engine = engine_for(family, device, precision)
            gaps = (
                sampler_gap(engine),
                gradient_gap(engine),
                gradient_gap(engine_for(family, device, precision, train_budget=8)),
            )
            print(
                f"{family} in {precision}: sampler {gaps[0]:.1e}, gradient {gaps[1]:.1e}, "
                f"with recomputation {gaps[2]:.1e}"
            )
            assert engine.is_fast
            assert max(gaps) < tolerance


def our_step(engine, prompts, new_tokens):
    rollouts = sample(
        engine, Decoding(new_tokens), [Request(prompt, (slot,), range(ROLLOUTS)) for slot, prompt in enumerate(prompts)]
    )
    groups, tokens = ([Branches(prompt, []) for prompt in prompts], sum(len(rollout.tokens) for rollout in rollouts))
    for rollout in rollouts:
        groups[rollout.request].completions.append(Completion(rollout.tokens, rollout.index % 2 - 0.5, 1))
    engine.run(groups, 1.0, Objective(tokens))
    return tokens


def plain_step(engine, prompts, new_tokens):
    rows = [prompt for prompt in prompts for _ in range(ROLLOUTS)]
    with engine.network.autocast():
        completions = plain.generate(engine.model, rows, new_tokens, do_sample=True, top_k=0)
    pairs, tokens = list(zip(rows, completions, strict=True)), sum(map(len, completions))
    for start in range(0, len(pairs), ROLLOUTS):
        with engine.network.autocast():
            logprobs = plain.padded_logprobs(engine.model, pairs[start : start + ROLLOUTS])
        (-sum((index % 2 - 0.5) * logp.sum() for index, (logp, _) in enumerate(logprobs)) / tokens).backward()
    return tokens


def seconds_a_token(step, engine, adamw, prompts, new_tokens):
    def whole(length):
        tokens = step(engine, prompts, length)
        torch.nn.utils.clip_grad_norm_(engine.model.parameters(), 0.3)
        adamw.step()
        adamw.zero_grad()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return tokens

    whole(4)
    seconds, tokens = timed(lambda: whole(new_tokens))
    return seconds / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse, device = parser.parse_args().rehearse, "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not rehearse:
        parser.error("PyTorch sees no GPU; --rehearse runs this code on the CPU")
    check_equivalence(device)
    count, new_tokens, tokenizer = (
        2 if rehearse else 16,
        8 if rehearse else 512,
        tiny.tokenizer(chat_template=tiny.CHAT),
    )
    with torch.device(device):
        model = tiny.model("qwen3", **({} if rehearse else QWEN3_1_7B))
    chats = [[{"role": "user", "content": f"{n} " + "x" * 200}] for n in range(count)]
    prompts = [
        tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        for chat in chats
    ]
    engine, adamw = Engine(model, tokenizer, "bf16"), torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ours, theirs = (seconds_a_token(step, engine, adamw, prompts, new_tokens) for step in (our_step, plain_step))
    print(
        f"{device}, {count} x {ROLLOUTS} x {new_tokens}: {1000 * ours:.3f} ms a token, "
        f"{theirs / ours:.2f}x generate and a padded backward pass"
    )
    if find_spec("trl"):
        from benchmarks.trl_step import trl_step

        with tempfile.TemporaryDirectory() as folder:
            model.cpu().save_pretrained(folder)
            del engine, adamw
            trl = trl_step(
                folder,
                chats,
                rollouts=ROLLOUTS,
                new_tokens=new_tokens,
                precision="bf16",
                device=device,
                tokenizer=tokenizer,
            )
        print(f"{trl['seconds'] / trl['tokens'] / ours:.2f}x TRL without vLLM")


if __name__ == "__main__":
    main()
