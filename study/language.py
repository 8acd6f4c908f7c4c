"""One run of a language model, by `curverl.train` and `curverl.evaluate`."""

import curverl
from curverl.runs.eval_folder import EvalFolder
from curverl.runs.run import Run
from curverl.stats.scores import per_problem
from study.protocol import result

FORMAT = {"instruction": "", "stop": "}", "precision": "auto", "grader_workers": 1}


def train_and_score(scratch, asking, training, evaluation):
    rows = []
    if training["steps"]:
        run = curverl.train(FORMAT | asking | training, out=scratch / "run", save_every=training["steps"])
        asking, rows = asking | {"model": run / "model"}, Run(run).metrics()
    curverl.evaluate(FORMAT | asking | evaluation, samples=64, k=1, seed=training["seed"], out=scratch / "eval")
    (tallies,) = EvalFolder(scratch / "eval").tallies().values()
    problems = {figure: per_problem(figure, tallies) for figure in ("pass@1", "pass@64", "majority@64", "never_solved")}
    return result(problems, *([row[key] for row in rows] for key in ("useful_groups", "entropy", "grad_norm")))
