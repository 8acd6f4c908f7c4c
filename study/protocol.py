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

RULES_FILE = Path(__file__).with_name("rules.py")

# A variant is a table of settings for `curverl train`. Two keys are the study's: `share` is the share of the rung's
# steps to train for, and `curriculum` the share of them over which a curriculum widens.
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
    "p^-1.5": {"rule": f"{RULES_FILE}:power_1_5"},
    "p^-2": {"rule": f"{RULES_FILE}:power_2"},
    "prompt sampling": {"prompt_sampling": True},
    "kernel": {"kernel": "policy"},
    "half the rollouts": {"share": 0.5},
    "prompt sampling, half the rollouts": {"prompt_sampling": True, "share": 0.5},
}


def plus(alpha, push):
    """The variant of curverl-plus with these options, under its name."""
    options = {"alpha": alpha, "push": push}
    return {f"plus with alpha {alpha}, push {push}": {"rule": "curverl-plus", "rule_options": options}}


class Job(NamedTuple):
    """One run and its evaluation."""

    variant: str | tuple  # a name, or a trial's row and column
    lr: float  # the mean: a rate that falls starts from twice this
    seed: int
    split: str  # "dev" or "test"


class DevScores(NamedTuple):
    """A variant's mean scores on the dev problems."""

    pass_at_1: float
    pass_at_64: float


@dataclass(frozen=True, kw_only=True)
class Rung:
    """One experiment: a policy and a task, and the variants that are compared on them."""

    variants: dict
    rates: tuple  # the learning rates to search
    dev_seeds: range
    test_seeds: range
    steps: int
    prepare: Callable  # prepare(folder) makes what all runs share.
    run: Callable  # run(folder, scratch folder, settings of `curverl train`, split) returns a `result`.
    trials: dict = field(default_factory=dict)  # settings with an `lr`, by row and column, for the dev problems alone
    baselines: tuple = ("MaxRL", "CurveRL")  # the variants that the others are subtracted from

    @property
    def searched(self):
        """The variants whose learning rate is searched. The others name their rate in their settings."""
        return [variant for variant, settings in self.variants.items() if "lr" not in settings]

    def settings(self, job):
        """The settings of `curverl train` for this job."""
        trials = {(row, column): trial for row, columns in self.trials.items() for column, trial in columns.items()}
        variants = self.variants | trials | {"start": {"steps": 0}}
        settings = {"steps": self.steps, **variants[job.variant]}
        settings["steps"] = round(settings["steps"] * settings.pop("share", 1))
        settings["curriculum_steps"] = round(settings.pop("curriculum", 0) * self.steps)
        return settings | {"lr": job.lr * (2 if "lr_decay" in settings else 1), "seed": job.seed}


def result(problems, useful, entropy, norms):
    """What is stored of a job. `problems` has each score of each problem, and the others have an entry a step."""
    norms = np.array([norm for norm in norms if norm])
    training = {}
    if len(norms) > 1:
        last_fifth = max(len(entropy) // 5, 1)
        training = {
            "useful": np.mean(useful),
            "entropy": np.mean(entropy[-last_fifth:]),
            "roughness": np.abs(np.diff(norms)).mean() / norms.mean(),
        }
    return {
        "problems": {score: np.round(values, 5).tolist() for score, values in problems.items()},
        "training": {key: float(value) for key, value in training.items()},
    }


def _work(rung, folder, job, file):
    scratch = file.with_suffix("")
    files.write_json(file, rung.run(folder, scratch, rung.settings(job), job.split))
    files.remove(scratch)
    print("done:", *job, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Study:
    """A rung, and the folder that stores its results."""

    rung: Rung
    folder: Path
    jobs: int  # how many run at a time

    def results(self, jobs):
        """The result of each job. A job is run unless its result is stored."""
        paths = {job: self.folder / "results" / f"{self._key(job)}.json" for job in jobs}
        if missing := {path: job for job, path in paths.items() if not path.exists()}:
            with ProcessPoolExecutor(self.jobs, get_context("spawn")) as pool:
                pool.submit(self.rung.prepare, self.folder).result()
                for running in [pool.submit(_work, self.rung, self.folder, job, path) for path, job in missing.items()]:
                    running.result()
        return {job: jsonl.read_json(path) for job, path in paths.items()}

    def _key(self, job):
        described = repr((sorted(self.rung.settings(job).items()), job.split)).replace(str(RULES_FILE), "")
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @cached_property
    def search(self):
        """The scores on the dev problems, by variant or trial and by learning rate."""
        rung = self.rung
        tried = [
            ((row, column), trial["lr"]) for row, columns in rung.trials.items() for column, trial in columns.items()
        ]
        tried += [(variant, lr) for variant in rung.searched for lr in rung.rates]
        found = self.results([Job(variant, lr, seed, "dev") for variant, lr in tried for seed in rung.dev_seeds])

        def mean(variant, lr, score):
            return np.mean([found[Job(variant, lr, seed, "dev")]["problems"][score] for seed in rung.dev_seeds])

        return {
            (variant, lr): DevScores(mean(variant, lr, "pass@1"), mean(variant, lr, "pass@64")) for variant, lr in tried
        }

    def chosen_rate(self, variant):
        """The rate with the best pass@64 among those within a point of the best pass@1, which is flat near its top."""
        if variant not in self.rung.searched or len(self.rung.rates) == 1:
            return self.rung.variants[variant].get("lr", self.rung.rates[0])
        scores = {lr: self.search[variant, lr] for lr in self.rung.rates}
        best = max(score.pass_at_1 for score in scores.values())
        near_best = [lr for lr in scores if scores[lr].pass_at_1 >= best - 0.01]
        return max(near_best, key=lambda lr: scores[lr].pass_at_64)

    def reported(self, rates):
        """For each variant, its results on the test problems, one a seed, at the learning rate given for it."""
        seeds = self.rung.test_seeds
        found = self.results([Job(variant, lr, seed, "test") for seed in seeds for variant, lr in rates.items()])
        return {variant: [found[Job(variant, lr, seed, "test")] for seed in seeds] for variant, lr in rates.items()}
