"""From graded groups and their advantages to the gradient."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from curverl.engine.engine import Engine
from curverl.engine.network import Network
from curverl.engine.objective import Branches, Completion, Objective, kl_estimate
from curverl.engine.team import Team
from curverl.training.config import TrainConfig
from curverl.training.groups import Group
from curverl.weighting.groups import Floats


@dataclass(frozen=True)
class Pass:
    """Means over the tokens that were trained on, or None if there were none."""

    trained_tokens: int
    logprob_gap: float | None
    kl: float | None


def distinct_work(groups: Sequence[Group], advantages_BN: Floats, every_rollout: bool) -> list[Branches]:
    """Identical completions once, and none whose gradient is 0."""
    work = []
    for group, advantages in zip(groups, advantages_BN.tolist(), strict=True):
        distinct: dict[tuple[int, ...], Completion] = {}
        for graded, reward, advantage in zip(group.members, group.rewards, advantages, strict=True):
            if not math.isnan(reward):
                rollout = graded.rollout
                completion = distinct.setdefault(
                    tuple(rollout.tokens), Completion(rollout.tokens, sampled_logprobs=rollout.logprobs)
                )
                completion.advantage += advantage
                completion.count += 1
        if needed := [c for c in distinct.values() if c.advantage or every_rollout]:
            work.append(Branches(group.prompt.tokens, needed))
    return work


def share_of(work: list[Branches], team: Team) -> list[Branches]:
    """The largest group first, each to the rank that has least."""
    sizes = [group.size for group in work]
    loads, owners = [0] * team.size, {}
    for place in sorted(range(len(work)), key=lambda place: -sizes[place]):
        owners[place] = loads.index(min(loads))
        loads[owners[place]] += sizes[place]
    return [group for place, group in enumerate(work) if owners[place] == team.rank]


@dataclass(frozen=True)
class Policy:
    config: TrainConfig
    engine: Engine
    team: Team
    start: Network | None = None  # for the KL penalty; under LoRA it is the policy with its adapter off

    def backward(self, groups: Sequence[Group], advantages_BN: Floats) -> Pass:
        """Leave this rank's share of the gradient on the parameters."""
        config = self.config
        lengths = [
            len(g.rollout.tokens)
            for group in groups
            for g, r in zip(group.members, group.rewards, strict=True)
            if not math.isnan(r)
        ]
        denominator = sum(lengths) if config.loss_norm == "tokens" else len(lengths) * (config.max_new_tokens or 0)
        objective = Objective(max(denominator, 1), config.kl, config.entropy_bonus)
        work = share_of(distinct_work(groups, advantages_BN, objective.needs_every_rollout), self.team)
        tokens, gap, kl = (
            sum(column) for column in zip(*self.team.each(lambda: self._run(work, objective)), strict=True)
        )
        return Pass(int(tokens), gap / tokens if tokens else None, kl / max(sum(lengths), 1) if config.kl else None)

    def _run(self, work: list[Branches], objective: Objective) -> tuple[float, float, float]:
        engine, temperature = self.engine, self.config.temperature
        if not (completions := [c for group in work for c in group.completions]):
            return 0, 0, 0
        if objective.kl:
            with nullcontext() if self.start else engine.model.disable_adapter():
                for completion, logprobs in zip(
                    completions, engine.run(work, temperature, None, self.start), strict=True
                ):
                    completion.reference_logprobs = logprobs
        trained = engine.run(work, temperature, objective)
        sampled = torch.tensor([logprob for c in completions for logprob in c.sampled_logprobs])
        kl = sum(
            c.count * kl_estimate(logprobs, c.reference_logprobs).sum()
            for c, logprobs in zip(completions, trained, strict=True)
            if c.reference_logprobs is not None
        )
        return len(sampled), float((torch.cat(trained).cpu() - sampled).abs().sum()), float(kl)
