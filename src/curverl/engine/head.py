"""The output layer and the loss, forward and backward, on a few tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curverl.engine.kernels import add_product, product_for
from curverl.engine.network import Network
from curverl.engine.objective import Completion, Objective

_CHUNK_LOGITS = {"cpu": 41_000_000, "cuda": 320_000_000}


class Head:
    def __init__(self, network: Network, temperature: float, objective: Objective | None) -> None:
        """Without an objective, only log-probabilities are computed."""
        self.network, self.temperature, self.objective = network, temperature, objective
        self.weight = network.head.weight.detach().to(network.dtype)
        self.bias = None if network.head.bias is None else network.head.bias.detach().to(network.dtype)
        self.product = product_for(network)

    @torch.no_grad()
    def run(self, hidden_TD: Tensor, completions: Sequence[Completion]) -> tuple[Tensor, Tensor]:
        """Add the head's own gradient; return the log-probabilities and the gradient of `hidden_TD`."""
        network = self.network
        target_T = network.tensor([token for completion in completions for token in completion.tokens])
        terms = [(c.advantage, c.count, 0.0) for c in completions for _ in c.tokens]
        terms_T3 = network.tensor(terms, torch.float32)
        if references := [c.reference_logprobs for c in completions if c.reference_logprobs is not None]:
            terms_T3[:, 2] = torch.cat(references)
        logp_T, grad_TD = torch.empty_like(terms_T3[:, 0]), torch.empty_like(hidden_TD)
        chunks = -(-len(target_T) * network.vocabulary // _CHUNK_LOGITS[network.device.type])
        columns = (hidden_TD.to(network.dtype), target_T[:, None], terms_T3, logp_T, grad_TD)
        for chunk in zip(*(column.tensor_split(chunks) for column in columns), strict=True):
            self._chunk(*chunk)
        return logp_T, grad_TD

    def _chunk(self, hidden: Tensor, target: Tensor, terms: Tensor, logp_out: Tensor, grad_out: Tensor) -> None:
        network, objective = self.network, self.objective
        logits = network.cap(self.product(hidden, self.weight, self.bias).float())
        cap_slope = 1 - (logits / network.logit_cap).square_() if network.logit_cap else None
        if self.temperature != 1:
            logits /= self.temperature
        logp_TV = torch.log_softmax(logits, -1, out=logits)
        logp = logp_TV.gather(1, target)
        logp_out.copy_(logp[:, 0])
        if objective is None:
            return

        advantage, count, reference = terms.split(1, dim=1)
        scale = 1 / (objective.denominator * self.temperature)
        # pull = -dloss/dlogp, and dlogp/dlogits = onehot - p.
        pull = advantage * scale
        if objective.kl:
            pull += objective.kl * scale * count * torch.expm1(reference - logp)
        if objective.entropy_bonus:
            # dH/dlogits = -p (log p + H)
            probs = logp_TV.exp()
            logp_TV -= torch.linalg.vecdot(probs, logp_TV)[:, None]
            grad = logp_TV.mul_(objective.entropy_bonus * scale * count).add_(pull).mul_(probs)
        else:
            grad = logp_TV.exp_().mul_(pull)
        grad.scatter_add_(1, target, -pull)
        if cap_slope is not None:
            grad *= cap_slope

        weight, bias = network.head.weight, network.head.bias
        if bias is not None and bias.requires_grad:
            bias.grad = grad.sum(0) if bias.grad is None else bias.grad + grad.sum(0)
        grad = grad.to(network.dtype)
        if weight.requires_grad:
            add_product(weight, grad.T, hidden)
        grad_out.copy_(grad @ self.weight)
