"""One run of a language model, by `curverl.train` and `curverl.evaluate`."""

from contextlib import suppress

import curverl
from curverl.runs.eval_folder import EvalFolder
from curverl.runs.run import Run
from curverl.stats.scores import per_problem
from study.protocol import result

FORMAT = {"instruction": "", "stop": "}", "precision": "auto", "grader_workers": 1}
_ROLLOUTS = 8


class _Spent(Exception):
    pass


def train(out, settings):
    """A run whose groups grow stops once it has drawn as many rollouts as a plain one. Returns its last weights."""
    rows, steps = [], settings["steps"]

    def count(row):
        rows.append(row)
        if row["step"] < steps and sum(own["rollouts"] for own in rows) >= steps * settings["prompts"] * _ROLLOUTS:
            raise _Spent

    with suppress(_Spent):
        return curverl.train(FORMAT | settings, out=out, rollouts=_ROLLOUTS, save_every=steps, on_step=count) / "model"
    return Run(out).at("checkpoints", len(rows))


def train_and_score(scratch, asking, training, evaluation):
    rows = []
    if training["steps"]:
        asking = asking | {"model": train(scratch / "run", asking | training)}
        rows = Run(scratch / "run").metrics()
    curverl.evaluate(FORMAT | asking | evaluation, samples=64, k=1, seed=training["seed"], out=scratch / "eval")
    (tallies,) = EvalFolder(scratch / "eval").tallies().values()
    problems = {figure: per_problem(figure, tallies) for figure in ("pass@1", "pass@64", "majority@64", "never_solved")}
    return result(problems, *([row[key] for row in rows] for key in ("useful_groups", "entropy", "grad_norm")))
