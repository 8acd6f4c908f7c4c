"""Answer formats: how a prompt asks for the answer, and where a completion then holds it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from curverl.grading.boxes import after_thought, last_box

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."


class AnswerFormat(NamedTuple):
    instruction: str
    marker: str  # what a prompt that asks for it holds; "" if there is nothing to ask for
    find: Callable[[str], str | None]

    def extract(self, completion: str, thought_opened: bool = False) -> str | None:
        """The answer in what follows any thought, or None."""
        return (self.find(after_thought(completion, thought_opened)) or "").strip() or None


def _in_tags(text: str) -> str | None:
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return inside if opened else None


def _after(marker: str) -> Callable[[str], str | None]:
    """The rest of the last marker's line or, if that is empty, all below it."""

    def find(text: str) -> str | None:
        before, found, rest = text.rpartition(marker)
        if re.search(r"\*\*[\w ]{0,20}$", before[-22:]):  # **Answer:** 12, or **Final Answer: 12**
            rest = rest.replace("**", "", 1)
        line, _, below = rest.partition("\n")
        return (line.strip() or below) if found else None

    return find


BOXED = AnswerFormat(INSTRUCTION, "\\boxed", last_box)
FORMATS = {
    "boxed": BOXED,
    "tags": AnswerFormat(
        "Please reason step by step, and put your final answer between <answer> and </answer>.", "<answer>", _in_tags
    ),
    "hashes": AnswerFormat(
        "Please reason step by step, and write your final answer after ####.", "####", _after("####")
    ),
    "line": AnswerFormat(
        'Please reason step by step, and end with a line that starts with "Answer:".', "Answer:", _after("Answer:")
    ),
    "whole": AnswerFormat("Reply with the answer alone.", "", str),
}
