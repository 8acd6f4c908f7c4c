"""The task of a data set: its problems, asked as the settings say, and one grader."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from curverl.grading.grader import Grader, Submission, Verdict
from curverl.jsonl import digest
from curverl.tasks.dataset import Dataset, Problem
from curverl.tasks.prompts import render, warn_of_format
from curverl.tasks.settings import PromptSettings
from curverl.tasks.task import Prompt, Question

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class DatasetTask:
    dataset: Dataset
    settings: PromptSettings
    grader: Grader

    def __post_init__(self) -> None:
        warn_of_format(self.dataset, self.settings, self.grader.name)

    @property
    def source(self) -> str:
        return self.dataset.source

    @property
    def problems(self) -> Sequence[Problem]:
        return self.dataset.problems

    def ask(self, problem: Problem, tokenizer: "PreTrainedTokenizerBase | None") -> Question:
        return Question(render(problem, self.settings, tokenizer), self.settings.response_prefix)

    def grade(self, prompt: Prompt, completion: str, truncated: bool) -> Future[Verdict]:
        problem = prompt.problem
        return self.grader.submit(
            Submission(completion, problem.gold, problem.text, problem.row, truncated, prompt.opens_thought)
        )

    def fingerprints(self) -> dict[str, str]:
        rows = {"rows": digest(problem.row for problem in self.problems)} if "row" in self.grader.reads else {}
        return {"grader": self.grader.fingerprint} | rows
