"""Settings of the update. Importing this loads no torch."""

from typing import Literal

from pydantic import Field

from curverl.settings import Settings


class OptimiserSettings(Settings):
    lr: float = Field(1e-6, ge=0, le=1e30)
    """AdamW's learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly over these."""
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    """Towards 0 at the last step."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's decay of the weights."""
    grad_clip: float = Field(0.3, gt=0)
    """The largest gradient norm."""


class LossSettings(Settings):
    kl: float = Field(0.0, ge=0)
    """The weight of a KL penalty to the starting model."""
    entropy_bonus: float = Field(0.0, ge=0)
    """The weight of the tokens' entropy."""
    loss_norm: Literal["tokens", "constant"] = "tokens"
    """Divide by the step's tokens, or as Dr.GRPO by its responses times --max-new-tokens."""
