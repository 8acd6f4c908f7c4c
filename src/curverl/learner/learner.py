"""From graded groups and their advantages to the gradient."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from curverl.advantages.rewards import Floats
from curverl.distributed import World
from curverl.learner.batch import Objective, Sequences, distinct_sequences, share_of
from curverl.learner.loss import Loss, kl_estimate
from curverl.learner.passes import Passes
from curverl.models.network import Network
from curverl.rollouts.groups import Group


@dataclass(frozen=True)
class GradientStats:
    """Means over the tokens that were trained on, or None if there were none."""

    trained_tokens: int
    logprob_gap: float | None
    kl: float | None


@dataclass(frozen=True)
class Learner:
    passes: Passes
    loss: Loss
    temperature: float
    world: World
    response_tokens: int | None = None  # what every response counts as in the denominator, if not its length
    reference: Network | None = None  # the starting model; under LoRA it is the policy with its adapter off

    @property
    def network(self) -> Network:
        return self.passes.network

    def backward(self, groups: Sequence[Group], advantages_BN: Floats) -> GradientStats:
        """Leave this rank's share of the gradient on the parameters."""
        lengths = [
            len(g.rollout.tokens)
            for group in groups
            for g, r in zip(group.members, group.rewards, strict=True)
            if not math.isnan(r)
        ]
        denominator = len(lengths) * self.response_tokens if self.response_tokens else sum(lengths)
        objective = Objective(self.loss, max(denominator, 1))
        batch = share_of(distinct_sequences(groups, advantages_BN, self.loss), self.world)
        tokens, gap, kl = map(sum, zip(*self.world.on_each(lambda: self._run(batch, objective)), strict=True))
        mean_kl = kl / max(sum(lengths), 1) if self.loss.needs_reference else None
        return GradientStats(int(tokens), gap / tokens if tokens else None, mean_kl)

    def _run(self, batch: list[Sequences], objective: Objective) -> tuple[float, float, float]:
        if not (completions := [c for sequences in batch for c in sequences.completions]):
            return 0, 0, 0
        if self.loss.needs_reference:
            with nullcontext() if self.reference else self.network.policy.disable_adapter():
                references = self.passes.run(batch, self.temperature, None, self.reference)
            for completion, logprobs in zip(completions, references, strict=True):
                completion.reference_logprobs = logprobs
        trained = self.passes.run(batch, self.temperature, objective)
        sampled = torch.tensor([logprob for c in completions for logprob in c.sampled_logprobs])
        kl = sum(
            c.count * kl_estimate(logprobs, c.reference_logprobs).sum()
            for c, logprobs in zip(completions, trained, strict=True)
            if c.reference_logprobs is not None
        )
        return len(sampled), float((torch.cat(trained).cpu() - sampled).abs().sum()), float(kl)
