"""`curverl compare`: rules times seeds from one recipe, and their paired differences."""

import logging
import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from curverl import files, usercode
from curverl.advantages.rules import share_options
from curverl.errors import UserError, excerpt
from curverl.jsonl import Row
from curverl.report.page import write_report
from curverl.runs.eval_folder import EvalFolder
from curverl.runs.folder import Folder
from curverl.runs.run import Run
from curverl.stats.intervals import paired_mean
from curverl.stats.scores import fewest_samples, per_problem
from curverl.training.settings import TrainConfig, make_estimator
from curverl.training.train import train

log = logging.getLogger(__name__)

_MOST_SEEDS = 1000


def compare(recipe: TrainConfig, rules: Sequence[str], seeds: int) -> Row:
    """Seeds run on from the recipe's. Returns what is written to `compare.json`."""
    if not recipe.evaluates:
        raise UserError("compare needs problems to evaluate on; give --eval-data, or `data` under [eval]")
    if len(set(rules)) < max(len(rules), 2):
        raise UserError("--rules needs two or more different rules, such as curverl,grpo")
    if not 1 <= seeds <= _MOST_SEEDS:
        raise UserError(f"--seeds must be from 1 to {_MOST_SEEDS}, not {excerpt(seeds)}")
    options = share_options(rules, recipe.rule_options)
    folder = Folder(Path(recipe.out))
    configs = {rule: [_member(recipe, rule, options[rule], seed) for seed in range(seeds)] for rule in rules}
    if len({own[0].out for own in configs.values()}) < len(rules):
        raise UserError("two of --rules would share a folder; give their files or functions different names")
    for own in configs.values():
        make_estimator(own[0])

    from curverl.distributed import init_world
    from curverl.models.hardware import choose_device

    with init_world(choose_device(recipe.device)) as world, world.entered_on_main(lambda: folder.claimed("comparison")):
        for seed in range(seeds):  # Seed by seed, so that what is finished at any time is paired.
            for rule in rules:
                log.info("%s, seed %d of %d", rule, seed + 1, seeds)
                train(configs[rule][seed])
        runs = {rule: [Path(config.out) for config in own] for rule, own in configs.items()}
        return world.on_main(lambda: _conclude(folder.path, runs))


def _member(recipe: TrainConfig, rule: str, options: Row, offset: int) -> TrainConfig:
    name = re.sub(r"[^\w-]+", "-", Path(rule).name.replace(".py:", "-")) if usercode.is_reference(rule) else rule
    seed, out = recipe.seed + offset, Path(recipe.out)
    changes = {"rule": rule, "rule_options": options, "seed": seed, "out": out / f"{name}-seed{seed}"}
    return TrainConfig.load(recipe.model_dump() | changes, eval={"seed": recipe.eval.seed + offset})


def _conclude(out: Path, runs: dict[str, list[Path]]) -> Row:
    tallies = {rule: [EvalFolder(run / "after").tallies() for run in own] for rule, own in runs.items()}
    first = next(iter(runs.values()))
    n = min(fewest_samples(one) for own in tallies.values() for one in own)
    asked = [name for name in EvalFolder(first[0] / "after").summary() if name.startswith("pass@")]
    figures = list(dict.fromkeys(["pass@1", f"pass@{min(int(asked[-1][5:]), n)}", f"majority@{n}", "never_solved"]))
    # rule, figure -> for each benchmark, the shape (seeds, problems)
    scores = {
        (rule, figure): [np.array([per_problem(figure, one[name]) for one in own]) for name in sorted(own[0])]
        for rule, own in tallies.items()
        for figure in figures
    }
    differences = []
    for rule, own in runs.items():
        if idle := sum(not any(row["useful_groups"] for row in Run(run).metrics()) for run in own):
            log.warning("%s learnt nothing in %d of its %d runs: no group had a gradient", rule, idle, len(own))
    for rule, other in combinations(runs, 2):
        if tallies[rule] == tallies[other]:
            log.warning("The runs of %s and %s are identical on every problem, so they compare nothing", rule, other)
        for figure in figures:
            mean = paired_mean([a - b for a, b in zip(scores[rule, figure], scores[other, figure], strict=True)])
            verdict = "higher" if mean["low"] > 0 else "lower" if mean["high"] < 0 else "no difference shown"
            differences.append({"rule": rule, "against": other, "figure": figure, **mean, "verdict": verdict})
    means = {rule: {f: float(np.mean([table.mean() for table in scores[rule, f]])) for f in figures} for rule in runs}
    result = {"seeds": len(first), "means": means, "differences": differences}
    files.write_json(out / "compare.json", result)
    write_report([run for own in runs.values() for run in own], out / "report.html")
    return result
