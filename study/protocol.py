"""The same treatment for every variant: choose a learning rate on one set of problems and seeds, report on another."""

import hashlib
import sys
import tomllib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from curverl import files, jsonl

_RULES = Path(__file__).with_name("rules.py")

# Settings of `curverl train`. `share` is that of the rung's steps; `curriculum` widens over this share of them.
RULES = {
    "REINFORCE": {"rule": "reinforce"},
    "GRPO": {"rule": "grpo"},
    "MaxRL": {"rule": "maxrl"},
    "CurveRL": {"rule": "curverl"},
    "curriculum": {"rule": "grpo", "curriculum": 0.8},
    "curverl-plus": {"rule": "curverl-plus"},
}
RECIPE = tomllib.loads((Path(__file__).parents[1] / "recipes/replay.toml").read_text())
OPTIONS = {
    "window 1": {"window": 1},
    "window 50": {"window": 50},
    "kde": {"rule_options": {"reference": "kde"}},
    "streaming": {"rule_options": {"reference": "streaming"}},
    "p^-1.5": {"rule": f"{_RULES}:power_1_5"},
    "p^-2": {"rule": f"{_RULES}:power_2"},
    "prompt sampling": {"prompt_sampling": True},
    "kernel": {"kernel": "policy"},
    "half the rollouts": {"share": 0.5},
    "prompt sampling, half the rollouts": {"prompt_sampling": True, "share": 0.5},
}


def plus(alpha, push):
    options = {"alpha": alpha, "push": push}
    return {f"plus with alpha {alpha}, push {push}": {"rule": "curverl-plus", "rule_options": options}}


class Job(NamedTuple):
    variant: str | tuple  # a name, or a trial's row and column
    lr: float  # the mean: a rate that falls starts from twice this
    seed: int
    split: str  # "dev" or "test"


@dataclass(frozen=True)
class Rung:
    variants: dict
    rates: tuple
    dev_seeds: range
    test_seeds: range
    steps: int
    prepare: Callable  # (folder): makes what all runs share
    run: Callable  # (folder, scratch folder, settings of `curverl train`, split) -> result
    trials: dict = field(default_factory=dict)  # row -> column -> settings with an `lr`, for the dev problems alone

    @property
    def searched(self):
        """The other variants won a trial, and keep its learning rate."""
        return [variant for variant, own in self.variants.items() if "lr" not in own]

    def settings(self, job):
        trials = {(row, column): own for row, columns in self.trials.items() for column, own in columns.items()}
        settings = {"steps": self.steps, **(self.variants | trials | {"start": {"steps": 0}})[job.variant]}
        settings["steps"] = round(settings["steps"] * settings.pop("share", 1))
        settings["curriculum_steps"] = round(settings.pop("curriculum", 0) * self.steps)
        return settings | {"lr": job.lr * (2 if "lr_decay" in settings else 1), "seed": job.seed}


def result(problems, useful, entropy, norms):
    """`problems` has each figure for each problem. The rest has an entry a step."""
    norms = np.array([norm for norm in norms if norm])
    training = (
        {
            "useful": np.mean(useful),
            "entropy": np.mean(entropy[-max(len(entropy) // 5, 1) :]),
            "roughness": np.abs(np.diff(norms)).mean() / norms.mean(),
        }
        if len(norms) > 1
        else {}
    )
    return {
        "problems": {figure: np.round(values, 5).tolist() for figure, values in problems.items()},
        "training": {key: float(value) for key, value in training.items()},
    }


def _work(rung, folder, job, file):
    files.write_json(file, rung.run(folder, scratch := file.with_suffix(""), rung.settings(job), job.split))
    files.remove(scratch)
    print("done:", *job, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Study:
    rung: Rung
    folder: Path
    jobs: int

    def results(self, jobs):
        """Each is run unless it is stored."""
        paths = {job: self.folder / "results" / f"{self._key(job)}.json" for job in jobs}
        if missing := {path: job for job, path in paths.items() if not path.exists()}:
            with ProcessPoolExecutor(self.jobs, get_context("spawn")) as pool:
                pool.submit(self.rung.prepare, self.folder).result()
                for running in [pool.submit(_work, self.rung, self.folder, job, path) for path, job in missing.items()]:
                    running.result()
        return {job: jsonl.read_json(path) for job, path in paths.items()}

    def _key(self, job):
        described = repr((sorted(self.rung.settings(job).items()), job.split)).replace(str(_RULES), "")
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @cached_property
    def search(self):
        """(variant or trial, learning rate) -> mean pass@1 and pass@64 on the dev problems."""
        rung = self.rung
        tried = [((row, column), own["lr"]) for row, columns in rung.trials.items() for column, own in columns.items()]
        tried += [(v, lr) for v in rung.searched for lr in rung.rates]
        found = self.results([Job(v, lr, seed, "dev") for v, lr in tried for seed in rung.dev_seeds])
        return {
            (v, lr): tuple(
                np.mean([found[Job(v, lr, seed, "dev")]["problems"][f] for seed in rung.dev_seeds])
                for f in ("pass@1", "pass@64")
            )
            for v, lr in tried
        }

    def chosen_rate(self, variant):
        """Of those within a point of the best pass@1, which is flat near its top, that with the best pass@64."""
        if variant not in self.rung.searched or len(self.rung.rates) == 1:
            return self.rung.variants[variant].get("lr", self.rung.rates[0])
        scores = {lr: self.search[variant, lr] for lr in self.rung.rates}
        best = max(first for first, _ in scores.values())
        return max((lr for lr in scores if scores[lr][0] >= best - 0.01), key=lambda lr: scores[lr][1])

    def reported(self, rates):
        """variant -> a result for each seed, at the learning rate given for it."""
        seeds = self.rung.test_seeds
        found = self.results([Job(variant, lr, seed, "test") for seed in seeds for variant, lr in rates.items()])
        return {variant: [found[Job(variant, lr, seed, "test")] for seed in seeds] for variant, lr in rates.items()}
