"""The output layer, forward and backward, on a chunk of tokens whose logits are held once and changed in place."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from curverl.ops.linear import add_product, fastest_product

# (log-probabilities, entropies if wanted), each (tokens,) -> a loss's derivatives by them
Derivatives = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Head:
    def __init__(self, layer: nn.Linear, dtype: torch.dtype, cap: float | None, temperature: float) -> None:
        self.layer, self.cap, self.temperature = layer, cap, temperature
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.product = fastest_product(layer.weight.device, dtype)

    @torch.no_grad()
    def run(
        self, hidden_TD: Tensor, target_T: Tensor, derivatives: Derivatives | None, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The targets' log-probabilities. Given `derivatives`, also the gradient of `hidden_TD`; its own is added."""
        hidden_TD, target_T1 = hidden_TD.to(self.weight.dtype), target_T[:, None]
        logits = soft_cap(self.product(hidden_TD, self.weight, self.bias).float(), self.cap)
        cap_slope = 1 - (logits / self.cap).square_() if self.cap else None
        if self.temperature != 1:
            logits /= self.temperature
        logp_TV = torch.log_softmax(logits, -1, out=logits)
        logp_T = logp_TV.gather(1, target_T1)[:, 0]
        if derivatives is None:
            return logp_T, None

        probs_TV = logp_TV.exp() if with_entropy else logp_TV.exp_()
        entropy_T = -torch.linalg.vecdot(probs_TV, logp_TV) if with_entropy else None
        by_logp_T, by_entropy_T = derivatives(logp_T, entropy_T)
        by_logp_T1 = by_logp_T[:, None] / self.temperature
        # dlogp/dlogits = onehot - p, and dH/dlogits = -p (log p + H).
        if entropy_T is None or by_entropy_T is None:
            grad = probs_TV.mul_(-by_logp_T1)
        else:
            grad = logp_TV.add_(entropy_T[:, None]).mul_(by_entropy_T[:, None] / -self.temperature)
            grad.sub_(by_logp_T1).mul_(probs_TV)
        grad.scatter_add_(1, target_T1, by_logp_T1)
        if cap_slope is not None:
            grad *= cap_slope

        weight, bias = self.layer.weight, self.layer.bias
        if bias is not None and bias.requires_grad:
            bias.grad = grad.sum(0) if bias.grad is None else bias.grad + grad.sum(0)
        grad = grad.to(self.weight.dtype)
        if weight.requires_grad:
            add_product(weight, grad.T, hidden_TD)
        return logp_T, grad @ self.weight
