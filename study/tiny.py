"""A two-layer transformer, pre-trained part of the way on sums of one to four digits."""

import random

import torch

from curverl import files, jsonl
from study.language import train_and_score
from study.protocol import OPTIONS, RULES, Rung, plus
from tests.support import tiny

# The tokenizer drops other characters, so of the prefix below the model sees "{". The plus is a letter, so that
# repeating the problem is no answer.
ALPHABET = "0123456789p{}"
_SIZES = {"dev": 128, "test": 192, "train": 1024}
_PRETRAINED_TO = 0.25


def _sum(sampler):
    digits = sampler.choice([1, 2, 2, 3, 3, 3, 4, 4, 4])
    a, b = (sampler.randrange(10**digits) for _ in range(2))
    return {"problem": f"{a}p{b}", "answer": str(a + b), "digits": digits}


def prepare(folder):
    if (folder / "start").exists():
        return
    sampler, held_out = random.Random(0), set()
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in _SIZES.items():
        rows = {}
        while len(rows) < size:
            if (row := _sum(sampler))["problem"] not in held_out:
                rows[row["problem"]] = row
        held_out |= rows.keys() if split != "train" else set()
        with files.replacing(folder / f"{split}.jsonl") as partial:
            jsonl.append(partial, list(rows.values()))

    tokenizer = tiny.tokenizer(ALPHABET)
    model = tiny.model(
        vocab_size=len(tokenizer), hidden_size=64, intermediate_size=192, num_key_value_heads=4, initializer_range=0.05
    )
    adamw, pass_rate = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98)), 0
    while pass_rate < _PRETRAINED_TO:
        rows = [row for row in (_sum(sampler) for _ in range(128)) if row["problem"] not in held_out]
        batch = tokenizer([f"{row['problem']}{{{row['answer']}}}" for row in rows], padding=True, return_tensors="pt")
        tokens = batch["input_ids"]
        is_answer = ((tokens == tokenizer.convert_tokens_to_ids("{")).cumsum(1)[:, :-1] > 0) * batch["attention_mask"][
            :, 1:
        ]
        losses = (
            torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:], reduction="none")
            * is_answer
        )
        losses.sum(1).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adamw.step()
        adamw.zero_grad()
        pass_rate = 0.9 * pass_rate + 0.1 * float((-losses.detach().sum(1)).exp().mean())
    with files.replacing(folder / "start") as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def run(folder, scratch, settings, split):
    asking = {"model": folder / "start", "response_prefix": "\\boxed{", "max_new_tokens": 6, "precision": "fp32"}
    training = (
        settings
        | {"data": folder / "train.jsonl", "prompts": 32}
        | ({"difficulty_column": "digits"} if settings["curriculum_steps"] else {})
    )
    return train_and_score(scratch, asking, training, {"data": folder / f"{split}.jsonl"})


_VARIANTS = {name: settings for name, settings in (RULES | OPTIONS).items() if name != "p^-2"} | plus(0, 2)
RUNG = Rung(_VARIANTS, (5e-5, 1.5e-4, 4.5e-4), range(100, 101), range(5), 50, prepare, run)
