"""The start-up check that a fast path computes what the model's stock code computes, on the device in use."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from curverl.models.hardware import is_out_of_memory
from curverl.models.network import Network
from curverl.models.widening import widened
from curverl.ops import private
from curverl.ops.attention import Layer
from curverl.ops.toolchain import triton_obstacle

log = logging.getLogger(__name__)

Gap = Callable[[Network], float]  # between a fast path and the plain one

_TOLERANCES = {
    "log-probabilities": {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.15},  # the mean difference
    "gradients": {torch.float32: 1e-2, torch.bfloat16: 0.5, torch.float16: 0.5},  # the relative distance
}
_TEXT = "Add 12 and 30, then take 7 away. What is left?"


def prompts(network: Network) -> list[list[int]]:
    """Two of unlike lengths to check on."""
    tokens = [*network.tokenizer.encode(_TEXT), *range(9)]  # A small vocabulary may hold none of that text.
    return [[token % network.vocabulary for token in tokens[:length]] for length in (9, 5)]


def obstacle(network: Network, logprob_gap: Gap, gradient_gap: Gap | None = None) -> str | None:
    """Why a fast path cannot serve this model, or None if it can. If only fusing is to blame, that is turned off."""
    reason = _obstacle(network, logprob_gap, gradient_gap)
    if reason and network.is_fused:
        network.is_fused = False
        if not _obstacle(network, logprob_gap, gradient_gap):
            log.warning("The model runs unfused, which is slower, because when fused %s", reason)
            return None
        network.is_fused = True
    return reason


def _obstacle(network: Network, logprob_gap: Gap, gradient_gap: Gap | None) -> str | None:
    if network.device.type == "cuda":
        triton_obstacle(network.device)  # Where Triton cannot run, this keeps torch's own operations off it.
    try:
        if reason := _other_layers(network):
            return reason
        with _whole_fp32():
            for what, dtype, gap in _gaps(network, logprob_gap, gradient_gap):
                if not gap <= _TOLERANCES[what][dtype]:
                    return f"this model's {what} differ from those of its stock code by {gap:.2g}"
    except Exception as error:  # Foreign model code can fail in any way on packed input.
        if is_out_of_memory(error):
            raise
        return f"this model does not run on packed input ({type(error).__name__}: {error})"
    return None


@contextmanager
def _whole_fp32() -> Iterator[None]:
    """Without TF32 or bf16 inside fp32 products, whose rounding is beyond our tolerance."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    chosen = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was left alone, and the backends were set one by one.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, chosen, strict=True):
            backend.fp32_precision = precision


def _gaps(network: Network, logprob_gap: Gap, gradient_gap: Gap | None) -> Iterator[tuple[str, torch.dtype, float]]:
    exact, is_stored_exactly = network.computing_in(torch.float32), network.head.weight.dtype == torch.float32
    # Always in fp32, since bf16's rounding would hide a wrong formula.
    with nullcontext() if is_stored_exactly else widened(network.model):
        gap = logprob_gap(exact)
    yield "log-probabilities", torch.float32, gap
    if gradient_gap and is_stored_exactly:
        yield "gradients", torch.float32, gradient_gap(exact)
    if network.dtype != torch.float32:  # It has other kernels.
        yield "log-probabilities", network.dtype, logprob_gap(network)
        if gradient_gap:
            yield "gradients", network.dtype, gradient_gap(network)


def _other_layers(network: Network) -> str | None:
    kinds = set(getattr(network.config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"this model has {', '.join(sorted(other))} layers"
    layers = _layers(network.computing_in(network.head.weight.dtype))
    if len(layers) < network.config.num_hidden_layers or private.is_stateful(network.model):
        return "not all of this model's layers are standard attention"
    # A window too wide for the comparison to reach must be one that we are told of.
    windowed = "sliding_attention" in kinds if kinds else getattr(network.config, "sliding_window", None)
    if windowed and not any(layer.window for layer in layers):
        return "this model applies its sliding window in its own way"
    return None


@torch.no_grad()
def _layers(network: Network) -> list[Layer]:
    layers = []

    def note(layer: Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        layers.append(layer)
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()

    with network.own_attention():
        network.hidden(network.tensor([[0]]), network.tensor([[0]]), note)
    return layers
