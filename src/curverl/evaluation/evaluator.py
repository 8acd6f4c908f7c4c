"""One evaluation folder, filled from wherever it stands."""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from curverl import files, jsonl, usercode
from curverl.distributed import World
from curverl.evaluation.samples import read_samples
from curverl.evaluation.scoring import settings_by_benchmark, tally
from curverl.evaluation.settings import EvalConfig, ScoreSettings
from curverl.evaluation.store import refresh
from curverl.jsonl import Row
from curverl.models import limits
from curverl.models.fingerprint import model_fingerprint
from curverl.models.network import Network
from curverl.progress import progress
from curverl.rollouts.engine import Request, RolloutEngine, SamplingParams
from curverl.rollouts.graded import graded_rollouts
from curverl.runs.changes import Changes
from curverl.runs.eval_folder import EvalFolder
from curverl.stats.scores import summarise
from curverl.tasks import dataset
from curverl.tasks.settings import TaskSettings
from curverl.tasks.task import Prompt, Task
from curverl.tasks.tokenizing import fit_prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_EVALUATION = 2  # Keeps these random numbers apart from training's.
# What may differ when an evaluation goes on. The model and the tasks are compared apart.
_FREE = {
    "samples", "k", "majority", "out", "device", "sample_budget", "trust_remote_code", "model", "tasks",
    *TaskSettings.model_fields,
}  # fmt: skip


@dataclass(frozen=True)
class Evaluator:
    config: EvalConfig
    benchmarks: Mapping[str, Task]
    prompts: dict[str, list[Prompt]]
    fingerprints: dict[str, str]  # of the model, the grader and any rows, as they were loaded

    @classmethod
    def prepare(
        cls,
        config: EvalConfig,
        benchmarks: Mapping[str, Task],
        tokenizer: "PreTrainedTokenizerBase",
        context: int | None,
    ) -> "Evaluator":
        known = [task.fingerprints() for task in benchmarks.values()]
        fingerprints = {
            key: " ".join(sorted({own[key] for own in known if key in own})) for own in known for key in own
        }
        fitted = {
            name: fit_prompts(task, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens)
            for name, task in benchmarks.items()
        }
        return cls(
            config.model_copy(update={"max_new_tokens": min(new_tokens for _, new_tokens in fitted.values())}),
            benchmarks,
            {name: prompts for name, (prompts, _) in fitted.items()},
            fingerprints | {"model": model_fingerprint(config.model)},
        )

    @property
    def longest(self) -> int:
        """Tokens of a prompt with its response."""
        return max(len(p.tokens) for own in self.prompts.values() for p in own) + (self.config.max_new_tokens or 0)

    def check_prompts(self, network: Network) -> None:
        tokens = [prompt.tokens for prompts in self.prompts.values() for prompt in prompts]
        limits.check_prompts(tokens, self.config.max_new_tokens or 0, network)

    def run(self, folder: EvalFolder, step: int | None, engine: Callable[[], RolloutEngine], world: World) -> Row:
        """Draw the samples that the folder lacks, and score all. `step` tells a run's models apart."""
        with world.entered_on_main(lambda: folder.claimed("evaluation")):
            self = self._named_as(world.on_main(lambda: folder.manifest().get("data", {})))
            done, homes = world.on_main(lambda: self._open(folder, step)), folder.samples_homes(self.prompts)
            for name, prompts in self.prompts.items():
                # Shared out by sample, so that 30 problems keep 8 processes equally busy.
                wanted = [
                    (p, i)
                    for p, prompt in enumerate(prompts)
                    for i in range(self.config.samples)
                    if i not in done[name, str(prompt.problem.id)]
                ]
                if wanted:
                    world.on_main(folder.forget_scores)
                    share = wanted[
                        len(wanted) * world.rank // world.size : len(wanted) * (world.rank + 1) // world.size
                    ]
                    world.on_each(lambda: self._draw(homes[name], name, share, engine()))  # noqa: B023
            return world.on_main(lambda: self._score(folder))

    def _named_as(self, stored: dict[str, str]) -> "Evaluator":
        """A benchmark whose file was renamed keeps the name that its samples have."""
        gone = {known: name for name, known in stored.items() if name not in self.benchmarks}
        names = {
            n: n if n in stored else gone.pop(dataset.fingerprint(t.problems), n) for n, t in self.benchmarks.items()
        }
        return replace(
            self,
            benchmarks={names[name]: data for name, data in self.benchmarks.items()},
            prompts={names[name]: prompts for name, prompts in self.prompts.items()},
        )

    def _open(self, folder: EvalFolder, step: int | None) -> dict[tuple[str, str], set[int]]:
        """Check that the stored samples are of this evaluation, and say which they are."""
        data = {name: dataset.fingerprint(task.problems) for name, task in self.benchmarks.items()}
        regrade = bool(folder.samples_files()) and self._check(folder, step, data)
        done = refresh(folder, self.benchmarks, self.prompts, self.config.max_new_tokens or 0, regrade)
        dropped = {name: len(own.problems) - len(self.prompts[name]) for name, own in self.benchmarks.items()}
        folder.write_config(self.config.model_copy(update={"out": str(folder.path)}))
        if any(key.endswith("rows") for key in self.fingerprints):
            folder.write_data_rows(
                {(name, str(p.id)): p.row for name, t in self.benchmarks.items() for p in t.problems}
            )
        folder.note(data=data, step=step, dropped_prompts=dropped, fingerprints=self.fingerprints)
        return done

    def _check(self, folder: EvalFolder, step: int | None, data: dict[str, str]) -> bool:
        """Refuse what would mix unlike samples. Returns whether their rewards may be out of date."""
        config, before, changes = self.config, folder.settings(EvalConfig), Changes(folder, self.fingerprints)
        changes.settings(before.flat(), {key: value for key, value in config.flat().items() if key not in _FREE})
        if (then := folder.fact("step")) != step and None not in (then, step):
            changes.settings({"model": f"{before.model} at step {then}"}, {"model": f"{config.model} at step {step}"})
        else:
            changes.model(before.model, config.model, model_fingerprint)
        stored = folder.fact("data")
        for name, own in self.benchmarks.items():
            if changes.is_read_otherwise(stored.get(name), own, config, "test", config.instruction):
                stored[name] = data[name]
        changes.settings({"data": stored}, {"data": data})
        changes.rows(", ".join(task.source for task in self.benchmarks.values()))
        tasks, tasks_before = config.task_settings(), before.task_settings()
        edited = changes.tasks(tasks_before, tasks, is_training=False)
        changes.refuse()
        for grader in edited:
            log.warning("--grader %s has changed, so the samples in %s are graded again", grader, folder.path)
        # An object may depend on anything, and another deadline changes which answers run out of time.
        is_unsure = any(
            usercode.is_object(now.grader) or now.grader_timeout != then.grader_timeout
            for now, then in zip(tasks, tasks_before, strict=True)
        )
        return bool(edited) or is_unsure or not folder.fact("fingerprints")

    def _draw(self, file: Path, name: str, wanted: list[tuple[int, int]], engine: RolloutEngine) -> None:
        config, indices = self.config, defaultdict[int, list[int]](list)
        for place, index in wanted:
            indices[place].append(index)
        prompts = [self.prompts[name][place] for place in indices]
        key = (config.seed, _EVALUATION, zlib.crc32(name.encode()))
        requests = [
            Request(p.tokens, (*key, p.problem.id), own) for p, own in zip(prompts, indices.values(), strict=True)
        ]
        params = SamplingParams.of(config)
        right = Counter[bool]()
        with progress(f"Sampling {name}", len(wanted)) as advance:
            for graded in graded_rollouts(engine, self.benchmarks[name], prompts, requests, params):
                with files.writing(file):
                    jsonl.append(file, [{"benchmark": name, **graded.row(prompts[graded.rollout.request])}])
                right[graded.verdict.reward == 1] += 1
                advance(f"{right[True] / right.total():.1%} right")

    def _score(self, folder: EvalFolder) -> Row:
        config = self.config
        samples = (s for s in read_samples(folder.samples_files()) if s.row["sample"] < config.samples)
        tallies, failures = tally(samples, settings_by_benchmark([folder], ScoreSettings(stored_rewards=True)))
        summary = summarise(tallies, config.k, config.majority)
        folder.note(grader_failures=failures)
        folder.write_scores(tallies, summary)
        return summary
