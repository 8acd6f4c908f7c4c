"""SmolLM2-135M on the built-in sums, from a start that was rewarded for the answer's format alone."""

from pathlib import Path

import curverl
from curverl import files
from curverl.workflows.demo import RECIPE
from study.language import FORMAT, train_and_score
from study.protocol import RULES, Rung

_ASKING = {key: RECIPE[key] for key in ("response_prefix", "max_new_tokens")}


def prepare(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if (folder / "start/model").exists():
        return
    # Without the chat template, whose system message is longer than the problem.
    with files.replacing(folder / "plain") as partial:
        AutoModelForCausalLM.from_pretrained(RECIPE["model"]).save_pretrained(partial)
        tokenizer = AutoTokenizer.from_pretrained(RECIPE["model"])
        tokenizer.chat_template = None
        tokenizer.save_pretrained(partial)
    training = {
        "data": "arithmetic",
        "grader": f"{Path(__file__).with_name('graders.py')}:well_formed",
        "rule": "grpo",
        "prompts": 16,
        "steps": 5,
        "lr": 2e-5,
    }
    curverl.train(FORMAT | _ASKING | training, model=folder / "plain", out=folder / "start")


def run(folder, scratch, settings, split):
    asking, training = (_ASKING | {"model": folder / "start/model"}, settings | {"data": "arithmetic", "prompts": 16})
    return train_and_score(
        scratch, asking, training, {"data": f"arithmetic-{split}", "limit": 48 if split == "dev" else 96}
    )


RUNG = Rung(RULES, (7e-6, 2e-5, 6e-5), range(100, 101), range(3), 20, prepare, run)
