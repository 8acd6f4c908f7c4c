"""One evaluation folder, filled from wherever it stands."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curverl import files, jsonl, usercode
from curverl.engine.rollouts import Decoding, Request, Sampler
from curverl.engine.team import Team
from curverl.errors import UserError
from curverl.evaluation.config import EvalConfig, EvalPlan
from curverl.evaluation.examiner import Examiner
from curverl.evaluation.samples import Sample, read_samples
from curverl.evaluation.scoring import tally
from curverl.grading.graders import Grader
from curverl.problems import dataset
from curverl.problems.config import ColumnSettings
from curverl.problems.dataset import Dataset
from curverl.problems.prompts import Prompt, fit_prompts
from curverl.progress import progress
from curverl.runs.evaluation import Evaluation
from curverl.stats.scores import summarise

_EVALUATION = 2  # Keeps these random numbers apart from training's.
# What may differ when an evaluation goes on. The data are compared by content.
_FREE = {
    "samples", "k", "majority", "out", "device", "sample_budget", "trust_remote_code", "grader_workers",
    "grader_timeout", *ColumnSettings.model_fields,
}  # fmt: skip


def load_benchmarks(plan: EvalPlan, grader: str, flags: str = "--") -> dict[str, Dataset]:
    custom = usercode.is_reference(grader)
    benchmarks: dict[str, Dataset] = {}
    for source in plan.data:
        loaded = dataset.load(source, plan, usual_split="test", flags=flags, keep_rows=custom)
        if loaded.name in benchmarks:
            raise UserError(
                f"{flags}data: {source} and {benchmarks[loaded.name].source} are both named {loaded.name!r}; rename one"
            )
        benchmarks[loaded.name] = loaded
    return benchmarks


def _is_graded(sample: Sample) -> bool:
    return sample.row.get("reward", "") is not None


@dataclass(frozen=True)
class Exam:
    config: EvalConfig
    prompts: dict[str, list[Prompt]]
    fingerprints: dict[str, str]
    dropped: dict[str, int]

    @classmethod
    def prepare(cls, config: EvalConfig, benchmarks: dict[str, Dataset], tokenizer: Any, context: int | None) -> "Exam":
        fitted = {
            name: fit_prompts(data, config, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens)
            for name, data in benchmarks.items()
        }
        return cls(
            config.model_copy(update={"max_new_tokens": min(new_tokens for _, new_tokens in fitted.values())}),
            {name: prompts for name, (prompts, _) in fitted.items()},
            {name: data.fingerprint() for name, data in benchmarks.items()},
            {name: len(data.problems) - len(fitted[name][0]) for name, data in benchmarks.items()},
        )

    def sit(
        self, folder: Evaluation, step: int | None, sampler: Callable[[], Sampler], grader: Grader, team: Team
    ) -> dict[str, Any]:
        """Draw the samples that the folder lacks, and score all. `step` tells a run's models apart."""
        with team.leading(lambda: folder.claimed("evaluation")):
            done = team.lead(lambda: self._open(folder, step))
            for name, prompts in self.prompts.items():
                # Shared out by sample, so that 30 problems keep 8 processes equally busy.
                wanted = [
                    (p, i)
                    for p, prompt in enumerate(prompts)
                    for i in range(self.config.samples)
                    if i not in done[name][str(prompt.problem.id)]
                ]
                if wanted:
                    share = wanted[len(wanted) * team.rank // team.size : len(wanted) * (team.rank + 1) // team.size]
                    team.each(lambda: self._draw(self._file(folder, name), name, share, sampler(), grader))  # noqa: B023
            return team.lead(lambda: self._score(folder, grader))

    def _file(self, folder: Evaluation, name: str) -> Path:
        return folder.samples_file(name, alone=len(self.prompts) == 1)

    def _open(self, folder: Evaluation, step: int | None) -> dict[str, dict[str, set[int]]]:
        """Check that the stored samples are of this evaluation, and say which they are."""
        if folder.samples_files() and (stored := folder.config()):
            facts = folder.manifest()
            before = EvalConfig.load(stored).flat() | {"data": facts.get("data")}
            now = {key: value for key, value in self.config.flat().items() if key not in _FREE} | {
                "data": self.fingerprints
            }
            if facts.get("step") != step:
                before["model"], now["model"] = (
                    f"{before['model']} at step {facts.get('step')}",
                    f"{now['model']} at step {step}",
                )
            folder.refuse_changes(before, now)
        folder.note(data=self.fingerprints, step=step, dropped_prompts=self.dropped)
        folder.write_config(self.config.model_copy(update={"out": str(folder.path)}))
        done: dict[str, dict[str, set[int]]] = {name: defaultdict(set) for name in self.prompts}
        for name in self.prompts:
            if (file := self._file(folder, name)).exists():
                failures = 0
                for sample in read_samples([file]):
                    if _is_graded(sample):
                        done[name][sample.problem_id].add(sample.row.get("sample", -1))
                    else:
                        failures += 1
                with files.writing(file):
                    jsonl.mend(file)
                if failures:  # They are drawn and graded again, since the grader may have been fixed.
                    with files.replacing(file) as partial:
                        jsonl.append(partial, [s.row for s in read_samples([file]) if _is_graded(s)])
        return done

    def _draw(self, file: Path, name: str, wanted: list[tuple[int, int]], sampler: Sampler, grader: Grader) -> None:
        config, indices = self.config, defaultdict[int, list[int]](list)
        for place, index in wanted:
            indices[place].append(index)
        prompts = [self.prompts[name][place] for place in indices]
        problems = [prompt.problem for prompt in prompts]
        key = (config.seed, _EVALUATION, zlib.crc32(name.encode()))
        requests = [
            Request(p.tokens, (*key, p.problem.id), own) for p, own in zip(prompts, indices.values(), strict=True)
        ]
        decoding = Decoding.of(config)
        right = Counter[bool]()
        with progress(f"Sampling {name}", len(wanted)) as advance:
            for graded in Examiner(sampler, grader, decoding, config.response_prefix).examine(problems, requests):
                with files.writing(file):
                    jsonl.append(file, [{"benchmark": name, **graded.row(problems[graded.rollout.request])}])
                right[graded.verdict.reward == 1] += 1
                advance(f"{right[True] / right.total():.1%} right")

    def _score(self, folder: Evaluation, grader: Grader) -> dict[str, Any]:
        samples = read_samples([self._file(folder, name) for name in self.prompts])
        tallies = tally(
            (s for s in samples if s.row.get("sample", 0) < self.config.samples), grader, stored_rewards=True
        )
        summary = summarise(tallies, self.config.k, self.config.majority)
        folder.write_scores(tallies, summary)
        return summary
