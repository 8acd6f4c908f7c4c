"""The Task seam: where problems come from, how they are asked, and who grades them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from curverl.grading.grader import Verdict
from curverl.tasks.dataset import Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Question(NamedTuple):
    """The model goes on from these two, joined. The second is also the start of the completion."""

    text: str
    response_prefix: str = ""


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    tokens: list[int]
    response_prefix: str = ""
    opens_thought: bool = False  # The chat template began a thought, which the completion must close.


class Task(Protocol):
    @property
    def source(self) -> str:
        """What messages call it."""
        ...

    @property
    def problems(self) -> Sequence[Problem]: ...

    def ask(self, problem: Problem, tokenizer: "PreTrainedTokenizerBase | None") -> Question: ...

    def grade(self, prompt: Prompt, completion: str, truncated: bool) -> Future[Verdict]: ...

    def fingerprints(self) -> dict[str, str]:
        """Of what decides rewards beside problems and golds: the `grader`, and the `rows` if it reads them."""
        ...
