"""What a worker runs for the paper's grader and for a user's own."""

import inspect
import logging
import math

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.grading.worker import Handler, limit_memory

_EXTRAS = ("problem", "row", "truncated")


def math_verify() -> Handler:
    """The boxed gold against the whole response."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    limit_memory()

    def handle(completion: str, golds: list[str]) -> bool:
        answers = parse(completion, [ExprExtractionConfig(), LatexExtractionConfig()])
        timed_out = False
        for gold in (read for text in golds for read in parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()])):
            for answer in answers:
                # As `verify` on the lists, but a comparison that runs out of time is counted.
                try:
                    if verify(gold, answer, raise_on_error=True):
                        return True
                except TimeoutException:
                    timed_out = True
                except Exception:
                    continue
        if timed_out:
            raise TimeoutError
        return False

    return handle


class UsersFunction:
    """Calls a user's `function(completion, gold)`. `reads` holds the extras that it names."""

    def __init__(self, spec: str) -> None:
        self._function = usercode.load(spec)
        try:
            signature = inspect.signature(self._function)
            self.reads = tuple(name for name in _EXTRAS if name in signature.parameters)
            signature.bind("", "", **dict.fromkeys(self.reads))
        except TypeError:
            raise UserError(
                f"--grader {spec} must be a function(completion, gold), which may also name {', '.join(_EXTRAS)}"
            ) from None

    def __call__(self, completion: str, gold: object, extras: dict[str, object]) -> float:
        result = self._function(completion, gold, **extras)
        if not hasattr(result, "__float__") or math.isnan(result):
            raise UserError(f"it returned {excerpt(result)}, which is not a number")
        return float(result)
