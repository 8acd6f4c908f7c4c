"""Passes over a batch, on the path that fits the model and within the memory that there is."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from curverl.learner.batch import Completion, Objective, Sequences, token_terms
from curverl.learner.gradient import shared_prefix_pass
from curverl.learner.loss import Loss, PolicyGradient
from curverl.models import check, hardware, patches
from curverl.models.network import Network

log = logging.getLogger(__name__)

_COMPARED_A_WEIGHT = 4096
# In fp16 a token's loss is multiplied by a scale, and not yet divided, so that its gradient does not underflow.
_FIRST_SCALE, _LEAST_SCALE, _SCALE_GROWTH = 256.0, 2.0**-12, 2 ** (1 / 200)


class Passes:
    def __init__(self, network: Network, budget: int) -> None:
        """`budget` bounds the tokens whose activations are held. The fast path is checked first."""
        self.network, self.budget = network, budget
        self.loss_scale = _FIRST_SCALE if network.dtype == torch.float16 else 1.0
        if obstacle := check.obstacle(network, _logprob_gap, _gradient_gap):
            log.warning("The gradient takes the plain, slower path, because %s", obstacle)
        self.is_fast = obstacle is None

    def run(
        self,
        batch: Sequence[Sequences],
        temperature: float,
        objective: Objective | None,
        network: Network | None = None,
    ) -> list[Tensor]:
        """Each completion's log-probabilities. With an objective, the parameters' gradients become its gradient."""
        while True:
            if objective is not None:
                self.network.policy.zero_grad()
            is_scaled = objective is not None and self.network.dtype == torch.float16
            own = self.undivided(objective.loss) if objective and is_scaled else objective
            logprobs = self.attempt(batch, temperature, own, network)
            if logprobs is not None and (not (objective and is_scaled) or self.divide(objective.denominator)):
                return logprobs

    def attempt(
        self,
        batch: Sequence[Sequences],
        temperature: float,
        objective: Objective | None,
        network: Network | None = None,
    ) -> list[Tensor] | None:
        """As `run`, adding to the gradients. Out of memory it spoils them, lowers the budget and returns None."""
        try:
            return (shared_prefix_pass if self.is_fast else plain_pass)(
                network or self.network, batch, temperature, objective, self.budget
            )
        except (RuntimeError, MemoryError) as error:
            needed = sum(sequences.size for sequences in batch)
            self.budget = hardware.halved(error, min(self.budget, needed), 1, "--train-budget")
        hardware.release(self.network.device)
        return None

    def undivided(self, loss: Loss) -> Objective:
        """For passes that `divide` is to follow."""
        return Objective(loss, 1 / self.loss_scale)

    def divide(self, denominator: float) -> bool:
        """Finish the gradients of an undivided objective. False if fp16 overflowed, after lowering the scale."""
        gradients = [p.grad for p in self.network.policy.parameters() if p.grad is not None]
        for gradient in gradients:
            gradient /= self.loss_scale * denominator
        if self.network.dtype != torch.float16:
            return True
        if self.loss_scale > _LEAST_SCALE and not torch.nn.utils.get_total_norm(gradients).isfinite():
            self.loss_scale /= 4
            return False
        self.loss_scale = min(self.loss_scale * _SCALE_GROWTH, _FIRST_SCALE)
        return True


def plain_pass(
    network: Network, batch: Sequence[Sequences], temperature: float, objective: Objective | None, budget: int
) -> list[Tensor]:
    """As `shared_prefix_pass`, through the stock forward pass and one whole sequence at a time."""
    logprobs = []
    for prompt, completion in ((sequences.prompt, c) for sequences in batch for c in sequences.completions):
        recomputed = patches.recomputed_layers(network) if len(prompt) + len(completion.tokens) > budget else {}
        with torch.set_grad_enabled(objective is not None), patches.applied(recomputed):
            logp_T, logp_TV = network.stock_logprobs(prompt, completion.tokens, temperature)
            logprobs.append(logp_T.detach())
            if objective is not None:
                entropy_T = -(logp_TV.exp() * logp_TV).sum(-1) if objective.loss.needs_entropy else None
                objective.value(logp_T, entropy_T, token_terms(network, [completion])).backward()
    return logprobs


def _probe(network: Network) -> list[Sequences]:
    return [
        Sequences(prompt, [Completion(prompt[:0:-3], 1.0), Completion(prompt[:2], -0.5)])
        for prompt in check.prompts(network)
    ]


def _logprob_gap(network: Network) -> float:
    fast, plain = (torch.cat(way(network, _probe(network), 1.0, None, 64)) for way in (shared_prefix_pass, plain_pass))
    return float((fast - plain).abs().mean())


def _gradient_gap(network: Network) -> float:
    """The relative distance between the two paths' gradients, on evenly spread entries of every weight."""
    samples = []
    for way in shared_prefix_pass, plain_pass:
        try:
            way(network, _probe(network), 1.0, Objective(PolicyGradient(), 1), 64)
            trained = (p for p in network.policy.parameters() if p.requires_grad)
            flat = ((torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained)
            samples.append(torch.cat([grad[:: len(grad) // _COMPARED_A_WEIGHT | 1].clone() for grad in flat]))
        finally:
            network.policy.zero_grad()
    return float((samples[0] - samples[1]).norm() / samples[1].norm().clamp_min(1e-30))
