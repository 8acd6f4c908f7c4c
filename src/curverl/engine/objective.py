"""What a step differentiates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Completion:
    """One distinct completion of a prompt, standing for `count` identical rollouts."""

    tokens: Sequence[int]
    advantage: float = 0.0  # summed over those rollouts
    count: int = 0
    sampled_logprobs: Sequence[float] = ()
    reference_logprobs: Tensor | None = None


@dataclass(frozen=True)
class Branches:
    """A prompt and the completions that are trained on."""

    prompt: Sequence[int]
    completions: list[Completion]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(completion.tokens) for completion in self.completions)


@dataclass(frozen=True)
class Objective:
    """The sum over tokens of -A log p + kl (e^d - d - 1) - entropy_bonus H, over `denominator`.

    d is log p_reference - log p, and H the entropy of the token's distribution.
    """

    denominator: float
    kl: float = 0.0
    entropy_bonus: float = 0.0

    @property
    def needs_every_rollout(self) -> bool:
        return bool(self.kl or self.entropy_bonus)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    return torch.expm1(reference - logprobs) - (reference - logprobs)
