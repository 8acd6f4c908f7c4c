from typing import Literal

from pydantic import Field, field_validator

from curverl import usercode
from curverl.settings import Settings

OnFailure = Literal["leave-out", "zero"]


class GraderSettings(Settings):
    grader: str = "math"
    """math (the last box), math-verify (the paper's reward) or FILE.py:FUNCTION."""
    grader_timeout: float | None = Field(None, gt=0, le=86_400)
    """Seconds for one answer. Default: 5 for math, otherwise 30."""
    grader_workers: int | None = Field(None, ge=1, le=1024)
    """Grading processes. Default: one a core, up to 8."""
    grader_failures: OnFailure = "zero"
    """What becomes of a sample on which your grader raises, hangs or returns no number."""

    @field_validator("grader")
    @classmethod
    def _known(cls, grader: str) -> str:
        if grader not in ("math", "math-verify") and not usercode.is_reference(grader):
            raise ValueError("expected math, math-verify or FILE.py:FUNCTION")
        return usercode.absolute(grader)
