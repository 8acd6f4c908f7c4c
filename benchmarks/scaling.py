"""Time and peak memory from 8 to 80 prompts a step, at the paper's shape on a narrow model.

1,024-token prompts, 4,096-token responses and 152,000 words. A step's tokens times that vocabulary would take
160 GB at 8 prompts. Options make it smaller: python -m benchmarks.scaling --rollouts 2 --new-tokens 512
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import curverl
from benchmarks.common import in_fresh_process, peak_gb
from curverl import jsonl
from curverl.runs.run import Run
from tests.support import tiny


def one_step(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Every word is a character of its own. The end token is one among 152,000, so responses run to their limit.
        words = [chr(0x20000 + number) for number in range(options.vocabulary - 2)]
        narrow = {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 8,
        }
        tiny.save(folder / "model", "qwen3", words, **narrow)
        rows = [{"problem": "".join(words[n : n + 1024]), "answer": "flip"} for n in range(options.prompts)]
        jsonl.append(folder / "data.jsonl", rows)
        settings = {key: getattr(options, key) for key in ("prompts", "rollouts")} | {
            "max_new_tokens": options.new_tokens,
            "steps": 1,
        }
        settings |= {
            "grader": f"{Path(__file__).with_name('coin.py')}:flip",
            "entropy_bonus": options.entropy_bonus,
            "instruction": "",
            "rule": "grpo",
        }
        settings |= {
            "sample_budget": 8 * (options.rollouts * options.new_tokens + 1024),
            "train_budget": 4096,
            "precision": "fp32",
        }
        (row,) = Run(
            curverl.train(settings, model=folder / "model", data=folder / "data.jsonl", out=folder / "run")
        ).metrics()
    print(json.dumps(row | {"gb": peak_gb()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=152_000)
    parser.add_argument("--entropy-bonus", type=float, default=0, help="above 0, every group is trained on")
    parser.add_argument("--prompts", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.prompts:
        one_step(options)
    else:
        for prompts in 8, 80:
            row = in_fresh_process("benchmarks.scaling", *sys.argv[1:], "--prompts", prompts)
            print(
                f"{prompts} prompts: {row['step_seconds']:.0f} s, {row['tokens']} tokens, "
                f"{row['trained_tokens']} trained on, peak {row['gb']:.2f} GB",
                flush=True,
            )
