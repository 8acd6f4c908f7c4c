from typing import Self

from pydantic import Field, model_validator

from curverl.engine.config import ModelSettings, SamplingSettings
from curverl.grading.config import GraderSettings
from curverl.problems.config import ColumnSettings, PromptSettings
from curverl.settings import Counts, Names, Settings, Source


class FigureSettings(Settings):
    k: Counts = ()
    """The k of pass@k, such as 1,8,64. Default: 1, 2, 4, ... up to the sample count."""
    majority: Counts = ()
    """Sizes of majority votes, beside that of all samples."""


class ScoreSettings(GraderSettings, FigureSettings):
    stored_rewards: bool = False
    """Take each sample's `reward` as it stands, and do not grade."""


class EvalPlan(ColumnSettings, SamplingSettings, FigureSettings):
    data: Names = ()
    """Benchmarks: files, hub names or short names, parted by commas."""
    samples: int = Field(8, ge=1, le=1 << 20)
    """Samples a problem."""
    temperature: float = Field(0.6, ge=0)
    """0 is greedy."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Sample among the likeliest tokens that add up to this."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are dropped. Default: only those that the context cannot hold."""

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if (largest := max((1, *self.k, *self.majority))) > self.samples:
            raise ValueError(
                f"a figure at k = {largest} needs {largest} samples a problem, not {self.samples}; "
                "raise --samples or lower --k"
            )
        return self


class EvalConfig(GraderSettings, PromptSettings, EvalPlan, ModelSettings):
    """The settings of `curverl eval`."""

    out: Source
    """The folder for samples and scores."""
