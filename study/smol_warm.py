"""SmolLM2-135M on the built-in sums, from a warm start that solves nearly all of them in 64 tries."""

import curverl
from curverl.tasks.builtin import arithmetic
from curverl.workflows import demo
from study.language import FORMAT, train_and_score
from study.protocol import RECIPE, RULES, Rung
from study.smol import ASKING

_PROMPTS = 8
_TAUGHT = 240  # problems of the warm start
_TRAINED = 160  # other problems, on which the rules train
_EVALUATED = {"dev": 128, "test": 256}


def prepare(folder):
    """Teach the answers of the first problems, once over."""
    if (folder / "start/model").exists():
        return
    steps = _TAUGHT // _PROMPTS
    curverl.train(
        FORMAT | ASKING,
        model=demo.RECIPE["model"],
        data=list(arithmetic("arithmetic"))[:_TAUGHT],
        prompts=_PROMPTS,
        steps=steps,
        save_every=steps,
        warm_start="answer",
        warm_start_steps=steps,
        warm_start_lr=1e-4,
        out=folder / "start",
    )


def run(folder, scratch, settings, split):
    asking = ASKING | {"model": folder / "start/model", "compile": "on"}
    training = {"data": list(arithmetic("arithmetic"))[_TAUGHT : _TAUGHT + _TRAINED], "prompts": _PROMPTS}
    evaluation = {"data": f"arithmetic-{split}", "limit": _EVALUATED[split], "temperature": 1, "top_p": 1}
    return train_and_score(scratch, asking, settings | training, evaluation)


RUNG = Rung(
    variants={
        "GRPO": RULES["GRPO"],
        "MaxRL": RULES["MaxRL"],
        # The search gives MaxRL a higher rate than the others, which alone can cost pass@64.
        "MaxRL at the lower rate": RULES["MaxRL"] | {"lr": 1e-5},
        "CurveRL": RULES["CurveRL"],
        "the recipe": RECIPE | {"replay_batch": _PROMPTS},
    },
    rates=(1e-5, 2e-5),
    dev_seeds=range(100, 101),
    test_seeds=range(5),
    steps=80,
    prepare=prepare,
    run=run,
    baselines=("GRPO", "MaxRL", "MaxRL at the lower rate", "CurveRL"),
)
