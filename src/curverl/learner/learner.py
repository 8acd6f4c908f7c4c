"""From graded groups and their advantages to the gradient."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from curverl.advantages.rewards import Floats
from curverl.distributed import World
from curverl.learner.batch import Objective, Sequences, distinct_sequences, share_of
from curverl.learner.loss import IMPORTANCE_CAP, ImportanceWeighted, Loss, kl_estimate
from curverl.learner.passes import Passes
from curverl.models.network import Network
from curverl.rollouts.groups import Group


@dataclass
class _Ahead:
    """What this rank has added to the gradient before the step's end."""

    advantages: dict[int, Floats] = field(default_factory=dict)  # by slot
    sums: Floats = field(default_factory=lambda: np.zeros(5))
    is_spoilt: bool = False


@dataclass
class Learner:
    passes: Passes
    loss: Loss
    temperature: float
    world: World
    response_tokens: int | None = None  # what every response counts as in the denominator, if not its length
    reference: Network | None = None  # the starting model; under LoRA it is the policy with its adapter off
    _ahead: _Ahead = field(default_factory=_Ahead)

    @property
    def network(self) -> Network:
        return self.passes.network

    def backward_ahead(self, slot: int, group: Group, advantages_N: Floats) -> None:
        """Start on the gradient with one finished group, while others are still being sampled."""
        ahead = self._ahead
        ahead.advantages[slot] = advantages_N
        if not ahead.is_spoilt and (batch := distinct_sequences([group], advantages_N[None], self.loss)):
            self._add_references(batch)
            trained = self.passes.attempt(batch, self.temperature, self.passes.undivided(self.loss))
            ahead.is_spoilt = trained is None
            ahead.sums += _sums(batch, trained) if trained else 0

    def backward(self, groups: Sequence[Group], advantages_BN: Floats) -> dict[str, float | None]:
        """Leave this rank's share of the gradient on the parameters. Returns means over the tokens trained on."""
        lengths = [
            len(g.rollout.tokens)
            for group in groups
            for g, r in zip(group.members, group.rewards, strict=True)
            if not math.isnan(r)
        ]
        denominator = max(len(lengths) * self.response_tokens if self.response_tokens else sum(lengths), 1)
        if (sums := self._finish_ahead(advantages_BN, denominator)) is None:
            batch = share_of(distinct_sequences(groups, advantages_BN, self.loss), self.world)
            sums = self.world.on_each(lambda: self._run(batch, Objective(self.loss, denominator)))
        tokens, fresh, gap, capped, kl = np.sum(sums, 0).tolist()
        stats = {"trained_tokens": int(tokens), "logprob_gap": gap / fresh if fresh else None}
        stats["kl"] = kl / max(sum(lengths), 1) if self.loss.needs_reference else None
        if isinstance(self.loss, ImportanceWeighted):
            stats["importance_capped"] = capped / fresh if fresh else None
        return stats

    def _finish_ahead(self, advantages_BN: Floats, denominator: float) -> list[Floats] | None:
        """Each rank's sums, if what was done ahead is the step's whole gradient. Otherwise that work is dropped."""
        ranks, self._ahead = self.world.gather(self._ahead), _Ahead()
        if not (used := {slot: own for ahead in ranks for slot, own in ahead.advantages.items()}):
            return None
        is_exact = not any(ahead.is_spoilt for ahead in ranks) and all(
            slot in used and np.allclose(used[slot], own[: len(used[slot])], rtol=1e-9, atol=0)
            for slot, own in enumerate(advantages_BN)
        )
        if is_exact and all(self.world.gather(self.passes.divide(denominator))):
            return [ahead.sums for ahead in ranks]
        self.network.policy.zero_grad()
        return None

    def _run(self, batch: list[Sequences], objective: Objective) -> Floats:
        if not batch:
            return np.zeros(5)
        self._add_references(batch)
        return _sums(batch, self.passes.run(batch, self.temperature, objective))

    def _add_references(self, batch: list[Sequences]) -> None:
        if self.loss.needs_reference:
            with nullcontext() if self.reference else self.network.policy.disable_adapter():
                references = self.passes.run(batch, self.temperature, None, self.reference)
            for completion, logprobs in zip((c for own in batch for c in own.completions), references, strict=True):
                completion.reference_logprobs = logprobs


def _sums(batch: list[Sequences], trained: list[torch.Tensor]) -> Floats:
    """Over the tokens: their number, those not replayed, their gap to the engine, its capped ratios, and the KL."""
    completions = [c for sequences in batch for c in sequences.completions]
    fresh = [logprobs[: len(c.sampled_logprobs)] for c, logprobs in zip(completions, trained, strict=True)]
    gaps = torch.cat(fresh).cpu() - torch.tensor([logprob for c in completions for logprob in c.sampled_logprobs])
    kl = sum(
        c.count * kl_estimate(logprobs, c.reference_logprobs).sum()
        for c, logprobs in zip(completions, trained, strict=True)
        if c.reference_logprobs is not None
    )
    capped = int((gaps.exp() > IMPORTANCE_CAP).sum())
    return np.array([sum(map(len, trained)), len(gaps), float(gaps.abs().sum()), capped, float(kl)])
