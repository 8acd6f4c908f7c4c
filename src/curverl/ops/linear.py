"""Matrix products by the quickest library, and their gradients added in place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.ops import private

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `F.linear`

_WORTH_ONEDNN = 1 << 16  # For a smaller weight, preparing a kernel for each new shape costs more than it saves.
_CAST_AT_ONCE = 1 << 20


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies in this precision on this device."""
    if device.type != "cpu" or dtype == torch.float16 or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool((has_bf16 := private.find(private.ONEDNN_HAS_BF16)) and has_bf16())


def fastest_product(device: torch.device, dtype: torch.dtype) -> Product:
    """It records no gradient."""
    if not (onednn := has_onednn(device, dtype) and private.find(private.ONEDNN_LINEAR)):
        return F.linear

    def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias) if weight.numel() < _WORTH_ONEDNN else onednn(x, weight, bias, "none", [], "")

    return product


def frozen_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """The layer with its weight packed for about this many rows. With few, a plain product spends half its time so."""
    product, dtype = fastest_product(weight.device, weight.dtype), weight.dtype
    if product is not F.linear and weight.numel() >= _WORTH_ONEDNN and (pack := private.find(private.ONEDNN_PACK)):
        weight = pack(weight, rows)
    return lambda x: product(x.to(dtype), weight, bias)


def add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """weight.grad += left @ right, with no temporary where the types allow."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    if left.dtype == weight.dtype:
        weight.grad.addmm_(left, right)
    else:
        # A CPU casts the whole addend first, which for the output layer is large.
        rows = _CAST_AT_ONCE // weight.shape[1] if weight.is_cpu else len(weight)
        for total, part in zip(weight.grad.split(rows), (left @ right).split(rows), strict=True):
            total.add_(part)


class AccumulatingLinear(torch.autograd.Function):
    """Adds the weight's gradient in place, and keeps no cast of the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return product(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (x,), grad = ctx.saved_tensors, grads[0].flatten(0, -2)
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        if needs_weight:
            add_product(ctx.weight, grad.T, x.flatten(0, -2))
        return (
            (grad @ ctx.weight.to(x.dtype)).view(x.shape) if needs_input else None,
            None,
            grad.sum(0, dtype=ctx.weight.dtype) if needs_bias else None,
            None,
        )
