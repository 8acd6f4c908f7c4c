"""Faster or leaner forward passes, swapped into a stock model for the length of a block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from curverl.engine.network import Network

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_WORTH_ONEDNN = 1 << 16  # For a smaller weight, preparing a kernel for each new shape costs more than it saves.
_CAST_AT_ONCE = 1 << 20


@contextmanager
def _forwards(replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in replacements.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in replacements:
            del module.forward


def _linears(network: Network) -> list[nn.Linear]:
    return [module for module in network.model.modules() if type(module) is nn.Linear]


def _adapted(network: Network) -> set[nn.Module]:
    """peft's LoRA layers."""
    return {module for module in network.model.modules() if type(getattr(module, "base_layer", None)) is nn.Linear}


def _has_onednn(network: Network) -> bool:
    if network.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return network.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.numel() < _WORTH_ONEDNN:
        return F.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def product_for(network: Network) -> Product:
    """`F.linear`, by the quickest library. It records no gradient."""
    return _onednn_linear if _has_onednn(network) else F.linear


def frozen_linears(network: Network, rows: int) -> AbstractContextManager[None]:
    """Cast and pack each weight once. With few rows, a plain product spends half its time repacking."""
    if network.dtype.itemsize > network.head.weight.dtype.itemsize:
        return _forwards({})  # The start-up check of a bf16 model, which has no room for all its weights in fp32.
    product = product_for(network)

    def freeze(module: Any) -> Callable[[Tensor], Tensor]:
        weight = module.weight.detach()
        if module in adapted:
            weight = weight + module.get_delta_weight("default").detach()
        weight = weight.to(network.dtype)
        bias = None if module.bias is None else module.bias.detach().to(network.dtype)
        if _has_onednn(network) and weight.numel() >= _WORTH_ONEDNN:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: product(x.to(network.dtype), weight, bias)

    # A LoRA layer becomes one product, with its adapter folded in.
    adapted = _adapted(network)
    inner = {module for layer in adapted for module in layer.modules()}
    return _forwards({module: freeze(module) for module in (set(_linears(network)) - inner) | adapted})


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


class _AccumulatingLinear(torch.autograd.Function):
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


def accumulating_linears(network: Network) -> AbstractContextManager[None]:
    """Add each weight's gradient in place, which makes small packs as cheap as large ones, and keep no cast weights."""
    product = product_for(network)

    def forward(module: nn.Linear, x: Tensor) -> Any:
        x = x.to(network.dtype)
        return _AccumulatingLinear.apply(x, module.weight, module.bias, product)  # type: ignore[no-untyped-call]

    return _forwards({module: partial(forward, module) for module in _linears(network)})


@contextmanager
def sparse_embeddings(network: Network) -> Iterator[None]:
    """Add a pack's rows to the gradient, where the stock module first makes one of the whole vocabulary."""
    table = network.model.get_input_embeddings()
    if not (torch.is_grad_enabled() and isinstance(table, nn.Embedding) and table.weight.requires_grad):
        yield
        return
    if table.weight.grad is None:
        table.weight.grad = torch.zeros_like(table.weight)  # The sum then stays dense.
    was_sparse, table.sparse = table.sparse, True
    try:
        yield
    finally:
        table.sparse = was_sparse


def lean_adapters(network: Network) -> AbstractContextManager[None]:
    """Add the adapter's product in place. peft makes three more passes over the output, in fp32."""

    def forward(module: Any, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(network.dtype)
        down, up = (half["default"].weight.to(network.dtype) for half in (module.lora_A, module.lora_B))
        output: Tensor = module.base_layer(rows).addmm_(F.linear(rows, down) * module.scaling["default"], up.T)
        return output.view(*x.shape[:-1], -1)

    return _forwards({module: partial(forward, module) for module in _adapted(network) if not module.disable_adapters})


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (x * scale).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    """Keeps its input alone, where the stock module keeps three tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, scale = _rms_norm(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight, scale), grad = ctx.saved_tensors, grads[0].contiguous()
        # LayerNorm's fused kernel, given a mean of 0, differs only by its term for that mean.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return grad_x.add_((grad @ weight)[..., None] * scale / x.shape[-1]), grad_weight, None


def lean_norms(network: Network) -> AbstractContextManager[None]:
    """For RMSNorm as Llama and Qwen write it."""

    def normed(module: Any, x: Tensor) -> Any:
        if x.is_cuda:
            with torch.autocast("cuda", enabled=False):
                return F.rms_norm(x, module.weight.shape, module.weight.to(x.dtype), module.variance_epsilon)
        if not x.dtype == module.weight.dtype == torch.float32:
            return type(module).forward(module, x)
        if not torch.is_grad_enabled():
            return _rms_norm(x, module.weight, module.variance_epsilon)[0]
        return _RMSNorm.apply(x, module.weight, module.variance_epsilon)  # type: ignore[no-untyped-call]

    def forward(module: Any, x: Tensor) -> Any:
        return normed(module, x).to(network.dtype)  # Or each product that reads it would cast, and keep, its own copy.

    norms = [
        m
        for m in network.model.modules()
        if type(m).__name__.endswith("RMSNorm")
        and hasattr(m, "variance_epsilon")
        and getattr(m, "weight", None) is not None
    ]
    return _forwards({norm: partial(forward, norm) for norm in norms})


def recomputed_layers(network: Network, enabled: bool) -> AbstractContextManager[None]:
    """Activation checkpointing. The stock switch needs training mode, which would turn dropout on."""
    layers = [m for m in network.model.modules() if enabled and isinstance(m, GradientCheckpointingLayer)]
    return _forwards({layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})
