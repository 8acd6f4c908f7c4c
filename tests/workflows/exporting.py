"""Runs to export, and ways to read an export."""

import json
import re

import torch
from safetensors.torch import load_file

from tests.helpers import ALPHABET
from tests.support import tiny

_LETTERS = ALPHABET + "bcdef"  # transformers finds stop texts only with a tokenizer that can spell abcdef.
TURN = 1  # the token with which the chat template ends a turn, and which the start does not declare
SUGGESTED = {"do_sample": True, "temperature": 0.3, "top_k": 2, "min_p": 0.2, "max_new_tokens": 2}


def chat_start(folder, **sizes):
    """A base model in bf16 with a chat template, a licence, and sampling suggestions."""
    tiny.tokenizer(_LETTERS, tiny.CHAT).save_pretrained(folder)
    model = tiny.model(vocab_size=len(_LETTERS) + 2, tie_word_embeddings=True, **sizes)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "pad_token_id": 0, **SUGGESTED}))
    (folder / "LICENSE").write_text("Free.")
    return str(folder)


def train(start, out, **settings):
    import curverl

    return curverl.train(
        {
            "model": start, "data": "arithmetic", "limit": 4, "out": str(out), "steps": 3, "prompts": 4, "lr": 1e-2,
            "max_new_tokens": 30, "stop": ["7"], "instruction": "", "precision": "fp32", "device": "cpu",
            "grader": lambda completion, gold: len(completion) % 2,
        } | settings
    )  # fmt: skip


def tensors(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def block(folder, language):
    """The first code block in this language on the model card."""
    return re.search(rf"^(```+){language}\n(.*?)^\1$", (folder / "README.md").read_text(), re.M | re.S)[2]
