"""Settings of the model and of sampling. Importing this loads no torch."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from curverl.settings import Settings, Source


class ModelSettings(Settings):
    model: Source
    """A hub name, a model or adapter folder, or a run folder."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; trained weights are always fp32. auto takes bf16 where it is faster."""
    trust_remote_code: bool = False
    """Allow a model that brings its own Python code to run it."""
    sample_budget: int | None = Field(None, ge=1)
    """Tokens held in the cache while sampling. Default: from the free memory."""


class SamplingSettings(Settings):
    max_new_tokens: int | None = Field(None, ge=1, le=1 << 20)
    """The longest response. Default: 4096, or what the model's context leaves."""
    top_k: int = Field(0, ge=0)
    """Sample among this many likeliest tokens; 0 for all."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, tokens already seen are less likely."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """Of all randomness."""


def located(model: str) -> str:
    """The same model from any working directory."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else model
