"""Faster or leaner forward passes, swapped into a stock model for the length of a block."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from curverl.models.fusion import fused_layers, siblings
from curverl.models.network import Network
from curverl.ops import private
from curverl.ops.linear import AccumulatingLinear
from curverl.ops.norm import RMSNorm, rms_norm

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

Forwards = dict[nn.Module, Callable[..., object]]


@contextmanager
def applied(*patches: Forwards) -> Iterator[None]:
    """Each module runs its replacement inside this block."""
    forwards = {module: forward for patch in patches for module, forward in patch.items()}
    outer = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
        for module, forward in outer.items():
            vars(module)["forward"] = forward


def for_sampling(network: Network, rows: int) -> Forwards:
    """About this many rows are decoded at once."""
    if network.dtype.itemsize > network.head.weight.dtype.itemsize:
        return _between_products(network)  # The start-up check of a bf16 model has no room for all weights in fp32.
    if not network.is_native:
        return frozen_linears(network, rows) | _between_products(network)
    joint = {module for layer in network.model.base_model.layers for own in siblings(layer) for module in own}
    return frozen_linears(network, rows, joint) | fused_layers(network, partial(_frozen_together, network, rows))


def for_gradient(network: Network) -> Forwards:
    return accumulating_linears(network) | lean_adapters(network) | _between_products(network)


def _between_products(network: Network) -> Forwards:
    return fused_layers(network) if network.is_fused else lean_norms(network)


def _linears(network: Network) -> list[nn.Linear]:
    return [module for module in network.model.modules() if type(module) is nn.Linear]


def _adapted(network: Network) -> set[nn.Module]:
    """peft's LoRA layers."""
    return {module for module in network.model.modules() if type(getattr(module, "base_layer", None)) is nn.Linear}


def _frozen(module: Any) -> tuple[Tensor, Tensor | None]:
    """Its weight and bias. On a CPU an adapter is folded in; a GPU has no room for a second base."""
    weight = module.weight.detach()
    if hasattr(module, "base_layer") and weight.is_cpu:
        weight = weight + module.get_delta_weight("default").detach()
    return weight, None if module.bias is None else module.bias.detach()


def _frozen_together(network: Network, rows: int, modules: Sequence[nn.Module]) -> Callable[[Tensor], Sequence[Tensor]]:
    weights, biases = zip(*map(_frozen, modules), strict=True)
    linear = network.products().frozen(torch.cat(weights), None if biases[0] is None else torch.cat(biases), rows)
    sizes = [len(weight) for weight in weights]
    return lambda x: linear(x).split_with_sizes(sizes, 1)


def frozen_linears(network: Network, rows: int, skipped: Collection[nn.Module] = ()) -> Forwards:
    """Cast and pack each weight once, for sampling about this many rows."""

    def freeze(module: Any) -> Callable[[Tensor], Tensor]:
        linear = network.products().frozen(*_frozen(module), rows)
        if module not in adapted or network.device.type == "cpu":
            return linear
        down, up = (half["default"].weight.detach().to(network.dtype) for half in (module.lora_A, module.lora_B))

        def with_adapter(x: Tensor) -> Tensor:
            flat = x.flatten(0, -2).to(network.dtype)
            output = linear(flat).addmm_(F.linear(flat, down), up.T, alpha=module.scaling["default"])
            return output.view(*x.shape[:-1], -1)

        return with_adapter

    adapted = _adapted(network)
    inner = {module for layer in adapted for module in layer.modules()}
    return {module: freeze(module) for module in (set(_linears(network)) - inner) | adapted if module not in skipped}


def accumulating_linears(network: Network) -> Forwards:
    """Add each weight's gradient in place, which makes small packs as cheap as large ones, and keep no cast weights."""
    products = network.products()

    def forward(module: nn.Linear, x: Tensor) -> Any:
        x = x.to(network.dtype)
        return AccumulatingLinear.apply(x, module.weight, module.bias, products)  # type: ignore[no-untyped-call]

    return {module: partial(forward, module) for module in _linears(network)}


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


def lean_adapters(network: Network) -> Forwards:
    """Add the adapter's product in place. peft makes three more passes over the output, in fp32."""

    def forward(module: "LoraLayer", x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(network.dtype)
        down, up = (half["default"].weight.to(network.dtype) for half in (module.lora_A, module.lora_B))
        output: Tensor = module.base_layer(rows).addmm_(F.linear(rows, down) * module.scaling["default"], up.T)
        return output.view(*x.shape[:-1], -1)

    return {module: partial(forward, module) for module in _adapted(network) if not module.disable_adapters}


def lean_norms(network: Network) -> Forwards:
    """For RMSNorm as Llama and Qwen write it."""
    backward = private.find(private.NORM_BACKWARD)

    def normed(module: Any, x: Tensor) -> Any:
        if x.is_cuda:
            with torch.autocast("cuda", enabled=False):
                return F.rms_norm(x, module.weight.shape, module.weight.to(x.dtype), module.variance_epsilon)
        if not x.dtype == module.weight.dtype == torch.float32 or backward is None:
            return type(module).forward(module, x)
        if not torch.is_grad_enabled():
            return rms_norm(x, module.weight, module.variance_epsilon)[0]
        return RMSNorm.apply(x, module.weight, module.variance_epsilon, backward)  # type: ignore[no-untyped-call]

    def forward(module: Any, x: Tensor) -> Any:
        return normed(module, x).to(network.dtype)  # Or each product that reads it would cast, and keep, its own copy.

    norms = [
        m
        for m in network.model.modules()
        if type(m).__name__.endswith("RMSNorm")
        and hasattr(m, "variance_epsilon")
        and getattr(m, "weight", None) is not None
    ]
    return {norm: partial(forward, norm) for norm in norms}


def recomputed_layers(network: Network) -> Forwards:
    """Activation checkpointing. The stock switch needs training mode, which would turn dropout on."""
    kind = private.find(private.DECODER_LAYER)
    layers = [module for module in network.model.modules() if kind in type(module).__mro__]
    return {layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers}
