"""The sequences that a step trains on, and how they are shared out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curverl.advantages.rewards import Floats
from curverl.distributed import World
from curverl.learner.loss import Loss, Tokens
from curverl.models.network import Network

if TYPE_CHECKING:  # The GPU check imports this module with torch and transformers alone.
    from curverl.rollouts.groups import Group

# In place of the sampled log-probability of a replayed token, for which the loss then gets the policy's own.
_UNSAMPLED = 1.0


@dataclass
class Completion:
    """It stands for `count` rollouts with the same tokens and advantage."""

    tokens: Sequence[int]
    advantage: float = 0.0
    count: int = 1
    sampled_logprobs: Sequence[float] = ()
    reference_logprobs: Tensor | None = None


@dataclass(frozen=True)
class Sequences:
    """A prompt and the completions that are trained on."""

    prompt: Sequence[int]
    completions: list[Completion]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(completion.tokens) for completion in self.completions)


@dataclass(frozen=True)
class Objective:
    """The sum of a loss over all rollouts' tokens, divided by `denominator`."""

    loss: Loss
    denominator: float

    def value(self, logprob_T: Tensor, entropy_T: Tensor | None, terms_T4: Tensor) -> Tensor:
        """The share of these tokens, whose `token_terms` are given."""
        count_T, advantage_T, sampled_T, reference_T = terms_T4.unbind(1)
        sampled_T = torch.where(sampled_T == _UNSAMPLED, logprob_T.detach(), sampled_T)
        entropy_T = torch.zeros_like(logprob_T) if entropy_T is None else entropy_T
        tokens = Tokens(logprob_T, entropy_T, advantage_T, sampled_T, reference_T)
        return (self.loss(tokens) * count_T).sum() / self.denominator


def token_terms(network: Network, completions: Sequence[Completion]) -> Tensor:
    """Each token's count, advantage, sampled log-probability and reference log-probability."""
    rows = [
        (c.count, c.advantage, q, 0.0) for c in completions for q in c.sampled_logprobs or [_UNSAMPLED] * len(c.tokens)
    ]
    terms_T4 = network.tensor(rows, torch.float32)
    if references := [c.reference_logprobs for c in completions if c.reference_logprobs is not None]:
        terms_T4[:, 3] = torch.cat(references)
    return terms_T4


def distinct_sequences(groups: Sequence["Group"], advantages_BN: Floats, loss: Loss) -> list[Sequences]:
    """Identical rollouts once, and none that is left out or has no gradient."""
    batch = []
    for group, row in zip(groups, advantages_BN.tolist(), strict=True):
        advantages = row[: len(group.members)]  # Rows are as long as the largest group.
        distinct: dict[tuple[float, ...], Completion] = {}
        for graded, reward, advantage in zip(group.members, group.rewards, advantages, strict=True):
            if not math.isnan(reward) and (advantage or loss.needs_entropy or loss.needs_reference):
                tokens, logprobs = graded.rollout.tokens, graded.rollout.logprobs
                distinct.setdefault(
                    (advantage, len(logprobs), *tokens), Completion(tokens, advantage, 0, logprobs)
                ).count += 1
        if distinct:
            batch.append(Sequences(group.prompt.tokens, list(distinct.values())))
    return batch


def share_of(batch: list[Sequences], world: World) -> list[Sequences]:
    """This rank's. The largest go first, each to the rank that has least."""
    sizes = [sequences.size for sequences in batch]
    loads, owners = [0] * world.size, {}
    for place in sorted(range(len(batch)), key=lambda place: -sizes[place]):
        owners[place] = loads.index(min(loads))
        loads[owners[place]] += sizes[place]
    return [sequences for place, sequences in enumerate(batch) if owners[place] == world.rank]
