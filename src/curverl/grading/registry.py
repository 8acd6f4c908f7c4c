"""Graders by name, for training, evaluation, both plug-ins and `grade`."""

import os
from collections.abc import Callable
from functools import cache, partial

from curverl.errors import UserError
from curverl.grading.external import FunctionGrader, MathVerifyGrader
from curverl.grading.grader import Grader, Submission
from curverl.grading.math.grader import MathGrader
from curverl.grading.pool import Workers
from curverl.grading.settings import GraderSettings

GRADERS: dict[str, Callable[[Workers], Grader]] = {"math": MathGrader, "math-verify": MathVerifyGrader}


def make_grader(settings: GraderSettings, waits: bool = False) -> Grader:
    """The grader that the settings name; close it after use. With `waits` it grades in the caller's thread."""
    make = GRADERS.get(settings.grader) or partial(FunctionGrader, settings.grader)
    return make(Workers(settings.grader_workers, settings.grader_timeout, waits))


@cache
def shared_grader(name: str = "math") -> Grader:
    """One for the whole process. It needs no thread of its own, so it also works while the interpreter shuts down."""
    return make_grader(GraderSettings.load(grader=name), waits=True)


os.register_at_fork(after_in_child=shared_grader.cache_clear)


def grade(completion: str, gold: object) -> bool:
    """Whether the last complete box of `completion` holds `gold`: text, a number or a list of alternatives."""
    if not isinstance(completion, str):
        raise UserError(f"completion must be text, not {type(completion).__name__}")
    return shared_grader().submit(Submission(completion, gold)).result().reward == 1
