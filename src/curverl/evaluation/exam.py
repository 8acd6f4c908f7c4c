"""One evaluation folder, filled from wherever it stands."""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from curverl import files, jsonl, usercode
from curverl.engine.fingerprint import fingerprint
from curverl.engine.rollouts import Decoding, Request, Sampler
from curverl.engine.team import Team
from curverl.errors import UserError
from curverl.evaluation.config import EvalConfig, EvalPlan, ScoreSettings
from curverl.evaluation.examiner import Examiner
from curverl.evaluation.samples import read_samples
from curverl.evaluation.store import refresh
from curverl.evaluation.tallies import Scorer
from curverl.grading import graders
from curverl.grading.graders import Grader
from curverl.problems import dataset
from curverl.problems.config import ColumnSettings
from curverl.problems.dataset import Dataset
from curverl.problems.prompts import Prompt, fit_prompts, warn_of_format
from curverl.progress import progress
from curverl.runs.changes import Changes, digest
from curverl.runs.evaluation import Evaluation
from curverl.runs.run import Run
from curverl.stats.scores import summarise

log = logging.getLogger(__name__)

_EVALUATION = 2  # Keeps these random numbers apart from training's.
# What may differ when an evaluation goes on. The model, the grader and the data are compared by content.
_FREE = {
    "samples", "k", "majority", "out", "device", "sample_budget", "trust_remote_code", "grader_workers",
    "grader_timeout", "grader_failures", "model", "grader", "data", *ColumnSettings.model_fields,
}  # fmt: skip


def load_benchmarks(plan: EvalPlan, grader: str, flags: str = "--") -> dict[str, Dataset]:
    custom = usercode.is_reference(grader)
    benchmarks: dict[str, Dataset] = {}
    for source in plan.data:
        loaded = dataset.load(source, plan, usual_split="test", flags=flags, keep_rows=custom, maths=not custom)
        if loaded.name in benchmarks:
            raise UserError(
                f"{flags}data: {source} and {benchmarks[loaded.name].source} are both named {loaded.name!r}; rename one"
            )
        benchmarks[loaded.name] = loaded
    return benchmarks


def weights_of(model: str) -> str:
    """What `--model` stands for: of a run, its newest model."""
    return str(Run(Path(model)).newest_model()[0]) if Run(Path(model)).kind == "run" else model


def model_fingerprint(model: str) -> str:
    return fingerprint(weights_of(model))


@dataclass(frozen=True)
class Exam:
    config: EvalConfig
    benchmarks: dict[str, Dataset]
    prompts: dict[str, list[Prompt]]
    fingerprints: dict[str, str]  # of the model and the grader, as they were loaded

    @classmethod
    def prepare(cls, config: EvalConfig, benchmarks: dict[str, Dataset], tokenizer: Any, context: int | None) -> "Exam":
        for data in benchmarks.values():
            warn_of_format(data, config, config.grader)
        fitted = {
            name: fit_prompts(data, config, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens)
            for name, data in benchmarks.items()
        }
        return cls(
            config.model_copy(update={"max_new_tokens": min(new_tokens for _, new_tokens in fitted.values())}),
            benchmarks,
            {name: prompts for name, (prompts, _) in fitted.items()},
            {"model": model_fingerprint(config.model), "grader": graders.fingerprint(config.grader)},
        )

    def sit(
        self, folder: Evaluation, step: int | None, sampler: Callable[[], Sampler], grader: Grader, team: Team
    ) -> dict[str, Any]:
        """Draw the samples that the folder lacks, and score all. `step` tells a run's models apart."""
        with team.leading(lambda: folder.claimed("evaluation")):
            self = self._named_as(team.lead(lambda: folder.manifest().get("data", {})))
            done, homes = team.lead(lambda: self._open(folder, step, grader)), folder.samples_homes(self.prompts)
            for name, prompts in self.prompts.items():
                # Shared out by sample, so that 30 problems keep 8 processes equally busy.
                wanted = [
                    (p, i)
                    for p, prompt in enumerate(prompts)
                    for i in range(self.config.samples)
                    if i not in done[name, str(prompt.problem.id)]
                ]
                if wanted:
                    team.lead(folder.forget_scores)
                    share = wanted[len(wanted) * team.rank // team.size : len(wanted) * (team.rank + 1) // team.size]
                    team.each(lambda: self._draw(homes[name], name, share, sampler(), grader))  # noqa: B023
            return team.lead(lambda: self._score(folder, grader))

    def _named_as(self, stored: dict[str, str]) -> "Exam":
        """A benchmark whose file was renamed keeps the name that its samples have."""
        gone = {known: name for name, known in stored.items() if name not in self.benchmarks}
        names = {n: n if n in stored else gone.pop(data.fingerprint(), n) for n, data in self.benchmarks.items()}
        return replace(
            self,
            benchmarks={names[name]: data for name, data in self.benchmarks.items()},
            prompts={names[name]: prompts for name, prompts in self.prompts.items()},
        )

    def _open(self, folder: Evaluation, step: int | None, grader: Grader) -> dict[tuple[str, str], set[int]]:
        """Check that the stored samples are of this evaluation, and say which they are."""
        data, fingerprints = {name: own.fingerprint() for name, own in self.benchmarks.items()}, self.fingerprints
        rows = {(name, str(p.id)): p.row for name, own in sorted(self.benchmarks.items()) for p in own.problems}
        if "row" in grader.reads:
            fingerprints = fingerprints | {"rows": digest(rows.values())}
        regrade = bool(folder.samples_files()) and self._check(folder, step, data, fingerprints)
        done = refresh(folder, self.prompts, grader, regrade)
        dropped = {name: len(own.problems) - len(self.prompts[name]) for name, own in self.benchmarks.items()}
        folder.write_config(self.config.model_copy(update={"out": str(folder.path)}))
        if "row" in grader.reads:
            folder.write_data_rows(rows)
        folder.note(data=data, step=step, dropped_prompts=dropped, fingerprints=fingerprints)
        return done

    def _check(self, folder: Evaluation, step: int | None, data: dict[str, str], fingerprints: dict[str, str]) -> bool:
        """Refuse what would mix unlike samples. Returns whether their rewards may be out of date."""
        config, before, changes = self.config, folder.settings(EvalConfig), Changes(folder, fingerprints)
        changes.settings(before.flat(), {key: value for key, value in config.flat().items() if key not in _FREE})
        if (then := folder.fact("step")) != step and None not in (then, step):
            changes.settings({"model": f"{before.model} at step {then}"}, {"model": f"{config.model} at step {step}"})
        else:
            changes.model(before.model, config.model, model_fingerprint)
        stored = folder.fact("data")
        for name, own in self.benchmarks.items():
            if changes.is_read_otherwise(stored.get(name), own, config, "test"):
                stored[name] = data[name]
        changes.settings({"data": stored}, {"data": data})
        changes.rows(", ".join(config.data))
        is_edited = changes.is_edited("grader", before.grader, config.grader)
        changes.refuse()
        if is_edited:
            log.warning("--grader %s has changed, so the samples in %s are graded again", config.grader, folder.path)
        has_other_deadline = (config.grader_timeout or 0) != (before.grader_timeout or 0)
        return is_edited or has_other_deadline or not folder.fact("fingerprints")

    def _draw(self, file: Path, name: str, wanted: list[tuple[int, int]], sampler: Sampler, grader: Grader) -> None:
        config, indices = self.config, defaultdict[int, list[int]](list)
        for place, index in wanted:
            indices[place].append(index)
        prompts = [self.prompts[name][place] for place in indices]
        key = (config.seed, _EVALUATION, zlib.crc32(name.encode()))
        requests = [
            Request(p.tokens, (*key, p.problem.id), own) for p, own in zip(prompts, indices.values(), strict=True)
        ]
        decoding = Decoding.of(config)
        right = Counter[bool]()
        with progress(f"Sampling {name}", len(wanted)) as advance:
            for graded in Examiner(sampler, grader, decoding, config.response_prefix).examine(prompts, requests):
                with files.writing(file):
                    jsonl.append(file, [{"benchmark": name, **graded.row(prompts[graded.rollout.request])}])
                right[graded.verdict.reward == 1] += 1
                advance(f"{right[True] / right.total():.1%} right")

    def _score(self, folder: Evaluation, grader: Grader) -> dict[str, Any]:
        config = self.config
        settings = ScoreSettings(stored_rewards=True, grader_failures=config.grader_failures)
        scorer = Scorer(grader, settings, needs_box=config.grader == "math")
        for sample in read_samples(folder.samples_files()):
            if sample.row["sample"] < config.samples:
                scorer.add(sample)
        tallies = scorer.finish()
        summary = summarise(tallies, config.k, config.majority)
        folder.note(grader_failures=scorer.failures.total())
        folder.write_scores(tallies, summary)
        return summary
