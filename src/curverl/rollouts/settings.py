"""Settings of sampling and of groups."""

from typing import Literal

from pydantic import Field

from curverl.grading.settings import OnFailure
from curverl.settings import Settings


class SamplingSettings(Settings):
    max_new_tokens: int | None = Field(None, ge=1, le=1 << 20)
    """The longest response. Default: 4096, or what the model's context leaves."""
    top_k: int = Field(0, ge=0)
    """Sample among this many likeliest tokens; 0 for all."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, tokens already seen are less likely."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """Of all randomness."""


class GroupSettings(Settings):
    rollouts: int = Field(8, ge=2, le=65_536)
    """Responses a prompt."""
    truncated: Literal["grade", "zero", "leave-out"] = "grade"
    """What becomes of a response that reaches --max-new-tokens."""
    grader_failures: OnFailure = "leave-out"
    """What becomes of a response on which your grader raises, hangs or returns no number."""
