"""CurveRL in stock verl. verl loads `plugin` by itself; this module holds the reward function."""

from typing import Any

from curverl.errors import UserError, excerpt
from curverl.grading.graders import shared_grader

__all__ = ["compute_score"]


def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Any = None,
    grader: str = "math",
    **_: Any,
) -> dict[str, float]:
    """For `reward.custom_reward_function`. `grader` comes from its `reward_kwargs`."""
    verdict = shared_grader(grader).submit(solution_str, ground_truth, row=extra_info).result()
    if verdict.reward is None:  # verl cannot leave a sample out, and 0 would pass for a wrong answer.
        raise UserError(f"the grader failed on the problem with the gold {excerpt(ground_truth)}: {verdict.failure}")
    return {"score": verdict.reward, "acc": float(verdict.reward == 1), "timed_out": float(verdict.timed_out)}
