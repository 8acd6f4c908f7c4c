"""One training step on episodes with a tool, here and in TRL's GRPOTrainer, back to back.

python -m benchmarks.tools GSM8K.jsonl [--turns 4] [--turn-tokens 48] [--sides trl,ours]
python -m benchmarks.tools GSM8K.jsonl --waiting

A model left to itself would give the two sides different work. So on both, each turn has exactly --turn-tokens
sampled tokens, and each but the last is read as one call of the tool, whatever it says. Both use Qwen2.5's chat
template, since TRL refuses one that has no tools. A coin gives the rewards, so nearly every group has a gradient.
Equal turns spare TRL the wait for a batch's longest turn. Our side times a run's first step, with the start of its
tool processes, and TRL's has had a short step before.

--waiting measures how much longer sampling takes with a tool that sleeps for a second, for 8 and for 128 episodes.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import curverl
from benchmarks import lookup
from benchmarks.coin import flip
from benchmarks.common import MODEL, in_fresh_process, machine, peak_gb
from benchmarks.step import COIN, ROLLOUTS

BUDGET = 2048  # tokens for a whole episode, which none reaches


def chats_of(options):
    rows = [json.loads(line) for line in Path(options.data).read_text().splitlines()[: options.prompts]]
    return [[{"role": "user", "content": row["question"]}] for row in rows]


def load(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates/qwen2_5.jinja").read_text()
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device), tokenizer


def arguments_of(options):
    return {"topic": "arithmetic", "seconds": options.sleep}


def fix_our_turns(options):
    """Let each turn end at its length alone, and be read as a call."""
    from curverl.rollouts.stopping import StopCriteria
    from curverl.tasks.chat.turns import ToolCall
    from curverl.tasks.tools import runner
    from curverl.tasks.tools.dialogue import Heard, TokenDialogue

    class FixedTurns(TokenDialogue):
        turns = 0

        @property
        def _room(self):
            return options.turn_tokens

        def hear(self, response):
            super().hear(response._replace(truncated=True))
            self.turns += 1
            calls = (ToolCall("look_up", arguments_of(options), "call00001"),) if self.turns < options.turns else ()
            self._turn = replace(self._turn, calls=calls, error=None, is_cut_off=False)
            return Heard(self._turn, self._turn.sampled_text)

    def close(stopping, rollout, prompt, params):
        if len(rollout.tokens) < params.max_new_tokens:
            return False
        rollout.text = stopping.tokenizer.decode(rollout.tokens)
        return True

    patch.object(runner, "TokenDialogue", FixedTurns).start()
    patch.object(StopCriteria, "close", close).start()


def time_our_step(options):
    """Print the step's metrics and exit."""
    fix_our_turns(options)
    model, tokenizer = load(options)
    folder = tempfile.mkdtemp()

    def report(row):
        calls = round(row["tool_calls"] * row["rollouts"])
        assert not row["tool_errors"]
        print(json.dumps(row | {"seconds": row["step_seconds"], "calls": calls, "gb": peak_gb()}), flush=True)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        shutil.rmtree(folder)
        os._exit(0)  # Ending the run in order would write a checkpoint.

    curverl.train(
        model=model,
        tokenizer=tokenizer,
        data=[{"messages": chat, "answer": "flip"} for chat in chats_of(options)],
        out=f"{folder}/run",
        tools=f"{lookup.__file__}:look_up",
        grader=COIN,
        rule="grpo",
        prompts=options.prompts,
        rollouts=ROLLOUTS,
        max_turns=options.turns,
        max_prompt_tokens=4096,
        max_new_tokens=BUDGET,
        precision=options.precision,
        device=options.device,
        compile=options.compile,
        on_step=report,
    )


def time_trl_step(options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer import grpo_trainer

    model, tokenizer = load(options)
    chats = chats_of(options)
    result = {}

    def parse_response(_, ids, **__):
        """The warm-up step has one turn. In the timed step, TRL parses a turn of every episode before the next turn."""
        message = {"role": "assistant", "content": tokenizer.decode(ids)}
        if trainer.state.global_step == 0:
            return message
        result["tokens"] += len(ids)
        if result["calls"] < (options.turns - 1) * len(chats) * ROLLOUTS:
            result["calls"] += 1
            function = {"name": "look_up", "arguments": arguments_of(options)}
            message["tool_calls"] = [{"type": "function", "function": function}]
        return message

    def reward(completions, **_):
        return [float(flip(completion[-1]["content"], "flip")) for completion in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            length = options.turn_tokens if state.global_step else 4
            trainer.generation_config.max_new_tokens = trainer.generation_config.min_new_tokens = length
            result.update(tokens=0, calls=0)
            self.start = time.perf_counter()

        def on_step_end(self, args, state, control, **_):
            if model.device.type == "cuda":
                torch.cuda.synchronize()
            result["seconds"] = time.perf_counter() - self.start

    with tempfile.TemporaryDirectory() as folder, patch.object(grpo_trainer, "parse_response", parse_response):
        warm_up = [[{"role": "user", "content": "What is 2 + 3?"}]] * len(chats)
        trainer = GRPOTrainer(
            model,
            reward,
            GRPOConfig(
                folder,
                use_cpu=options.device == "cpu",
                bf16=options.precision == "bf16",
                activation_checkpointing=False,
                per_device_train_batch_size=8,
                gradient_accumulation_steps=len(chats) * ROLLOUTS // 8,
                num_generations=ROLLOUTS,
                max_completion_length=BUDGET,
                max_steps=2,
                learning_rate=1e-6,
                max_grad_norm=0.3,
                shuffle_dataset=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
            train_dataset=Dataset.from_dict({"prompt": warm_up + chats}),
            processing_class=tokenizer,
            tools=[lookup.look_up],
            callbacks=[Clock()],
        )
        trainer.train()
    print(json.dumps(result | {"gb": peak_gb()}))


def run_side(side, precision, *more):
    return in_fresh_process("benchmarks.tools", *sys.argv[1:], "--precision", precision, "--side", side, *more)


def compare_sides(options, precision):
    print(f"{options.prompts} prompts x {ROLLOUTS} episodes x {options.turns} turns x {options.turn_tokens} tokens")
    rows = {}
    for side in options.sides.split(","):
        row = rows[side] = run_side(side, precision)
        line = f"{side:5}{row['seconds']:7.1f} s, {row['tokens']} tokens, {row['calls']} calls, {row['gb']:.2f} GB"
        if side == "ours":
            line += f"; sampling {row['sample_seconds']:.1f} s, gradient {row['gradient_seconds']:.1f} s"
        print(line, flush=True)
    if len(rows) == 2:
        for count in "tokens", "calls":
            assert rows["trl"][count] == rows["ours"][count], f"the two sides had different numbers of {count}"
        print(f"against TRL: {rows['trl']['seconds'] / rows['ours']['seconds']:.2f}x")


def measure_waiting(precision):
    for episodes in 8, 128:
        shape = ["--prompts", episodes // ROLLOUTS, "--turns", 2, "--turn-tokens", 4]
        quick, slow = (run_side("ours", precision, *shape, "--sleep", sleep)["sample_seconds"] for sleep in (0, 1))
        print(f"{episodes:4} episodes wait {slow - quick:.2f} s for a tool of 1 s ({slow:.2f} s against {quick:.2f} s)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=MODEL, help="its tokenizer must have ChatML's tokens")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--turn-tokens", type=int, default=48)
    parser.add_argument("--sleep", type=float, default=0, help="the seconds that each call of the tool takes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto", help="of both sides; auto takes the faster on this device")
    parser.add_argument("--compile", default="on")
    parser.add_argument("--sides", default="trl,ours")
    parser.add_argument("--waiting", action="store_true")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        {"trl": time_trl_step, "ours": time_our_step}[options.side](options)
        return
    from curverl.models.devices import choose_precision

    precision = choose_precision(options.precision, torch.device(options.device))
    print(f"{machine()}, {options.device}, {precision}", flush=True)
    if options.waiting:
        measure_waiting(precision)
    else:
        compare_sides(options, precision)


if __name__ == "__main__":
    main()
