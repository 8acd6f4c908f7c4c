"""SmolLM2-135M on the built-in sums, from a start that was rewarded for the answer's format alone."""

from pathlib import Path

import curverl
from curverl.workflows.demo import RECIPE
from study.language import train_and_score
from study.protocol import RULES, Rung

_ASKING = {key: RECIPE[key] for key in ("system_prompt", "response_prefix", "max_new_tokens")}
_WELL_FORMED = f"{Path(__file__).with_name('graders.py')}:well_formed"


def prepare(folder):
    """Five steps of the demo teach the format. More of them only narrow the model's answers."""
    if not (folder / "start/model").exists():
        recipe = {key: value for key, value in RECIPE.items() if key != "eval"}
        curverl.train(recipe, grader=_WELL_FORMED, steps=5, out=folder / "start")


def run(folder, scratch, settings, split):
    asking, training = _ASKING | {"model": folder / "start/model"}, settings | {"data": "arithmetic", "prompts": 16}
    return train_and_score(
        scratch, asking, training, {"data": f"arithmetic-{split}", "limit": 64 if split == "dev" else 128}
    )


RUNG = Rung(RULES, (1e-5, 3e-5), range(100, 101), range(3), 20, prepare, run, reports_every_rate=True)
