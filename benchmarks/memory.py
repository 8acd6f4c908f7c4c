"""The peak memory that `curverl plan` foretells on this CPU, against that of the run.

Two steps in fp32, in full and with LoRA, on random weights in the shapes of SmolLM2's two smaller models.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import curverl
from benchmarks.common import in_fresh_process, machine, peak_gb
from curverl import jsonl
from tests.support import tiny

VOCABULARY, PROMPT_TOKENS = 49_152, 64
# name: width, inner width, layers, query heads, key heads; and then the prompts and new tokens of a step
SIZES = {"135M": ((576, 1536, 30, 9, 3), 3, 64), "360M": ((960, 2560, 32, 15, 5), 2, 24)}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def prepare(folder, name):
    """Every word is a character of its own, and the end token is so rare that responses run to their limit."""
    shape, prompts, new_tokens = SIZES[name]
    words = [chr(0x20000 + number) for number in range(VOCABULARY - 2)]
    tiny.tokenizer(words).save_pretrained(folder / "model")
    model = tiny.model(
        "llama", VOCABULARY, tie_word_embeddings=True, pad_token_id=None, **dict(zip(_KEYS, shape, strict=True))
    )
    model.to(torch.bfloat16).save_pretrained(folder / "model")
    rows = [{"problem": "".join(words[n : n + PROMPT_TOKENS]), "answer": "flip"} for n in range(prompts)]
    jsonl.append(folder / "data.jsonl", rows)
    return {
        "model": str(folder / "model"), "data": str(folder / "data.jsonl"), "instruction": "", "rule": "grpo",
        "grader": f"{Path(__file__).with_name('coin.py')}:flip", "grader_workers": 1, "device": "cpu",
        "precision": "fp32", "steps": 2, "prompts": prompts, "rollouts": 6, "max_new_tokens": new_tokens,
        "max_prompt_tokens": PROMPT_TOKENS,
    }  # fmt: skip


def planned_gb(settings):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "curverl", "plan", "--json", *flags]
    peaks = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["peak_bytes"]
    return max(peaks, key=peaks.get), max(peaks.values()) / 1e9


def compare(name):
    with tempfile.TemporaryDirectory() as folder:
        common = prepare(Path(folder), name)
        for kind, rank in ("full", 0), ("LoRA", 16):
            with tempfile.TemporaryDirectory() as out:
                settings = common | {"lora_rank": rank, "out": out}
                phase, planned = planned_gb(settings)
                measured = in_fresh_process("benchmarks.memory", "--train", json.dumps(settings))
            print(
                f"{name}, {kind}: planned {planned:.2f} GB ({phase}), measured {measured:.2f} GB, "
                f"{planned / measured - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        curverl.train(options.train)
        print(peak_gb())
    else:
        print(machine())
        for size in options.sizes:
            compare(size)
