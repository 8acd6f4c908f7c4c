"""Whether a model runs fused, and its layers when it does."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from curverl.models.network import Network
from curverl.ops import fused
from curverl.ops.attention import Attention, Layer
from curverl.ops.native import build
from curverl.ops.native.layer import KERNELS
from curverl.ops.toolchain import triton_obstacle

log = logging.getLogger(__name__)

# Linear layers that read one input -> a function from that input to their outputs
Together = Callable[[Sequence[nn.Module]], Callable[[Tensor], Sequence[Tensor]]]

_LAYERS = {"llama": "LlamaDecoderLayer", "qwen2": "Qwen2DecoderLayer", "qwen3": "Qwen3DecoderLayer"}
# By device: operations a second; seconds that a token takes in a layer of any size; and the seconds of work from which
# fusing saves more than compiling takes.
_COSTS = {"cpu": (2e11, 1e-5, 30), "cuda": (5e13, 1e-6, 900)}


def choose(network: Network, setting: str, sampled_tokens: int, trained_tokens: int = 0) -> None:
    """Act on `--compile`, for a command of about this many tokens."""
    if setting == "off" or (setting == "auto" and not _repays(network, sampled_tokens, trained_tokens)):
        return
    if reason := _unfit(network):
        if setting == "on":
            log.warning("--compile on changes nothing, because %s", reason)
    elif network.device.type == "cuda":
        network.is_fused = not triton_obstacle(network.device)  # The sampler names the obstacle.
    elif reason := build.obstacle(network.dtype):
        log.warning("The model runs unfused, which is slower, because %s", reason)
    else:
        network.is_fused = True


def _repays(network: Network, sampled_tokens: int, trained_tokens: int) -> bool:
    rate, overhead, enough = _COSTS[network.device.type]
    operations = 2 * sum(weight.numel() for weight in network.model.parameters())
    seconds = operations / rate + overhead * network.config.num_hidden_layers
    return bool(seconds * (sampled_tokens + 3 * trained_tokens) >= enough)


def _unfit(network: Network) -> str | None:
    kind = network.model.config.model_type
    stock = f"transformers.models.{kind}.modeling_{kind}", _LAYERS.get(kind)
    kinds = {
        (type(layer).__module__, type(layer).__name__) for layer in getattr(network.model.base_model, "layers", ())
    }
    if kinds != {stock} or network.config.hidden_act != "silu":
        return "only the stock layers of Llama, Qwen2 and Qwen3 are fused"
    if network.device.type == "cpu" and network.dtype not in build.DTYPES:
        return "a CPU's kernels are for fp32 and bf16"
    return None


def apart(modules: Sequence[nn.Module]) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda x: [module(x) for module in modules]


def siblings(layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The linear layers behind each of its two norms."""
    attention, mlp = layer.self_attn, layer.mlp
    return [attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]


def functions_for(network: Network) -> fused.Fused:
    return KERNELS if network.is_native else fused.compiled()


def fused_layers(network: Network, together: Together = apart) -> dict[nn.Module, Callable[..., object]]:
    """In place of each layer's forward pass, and of the last norm's."""
    functions, body, dtype = functions_for(network), network.model.base_model, network.dtype

    def add_norm(norm: Any, residual: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return functions.add_norm(residual, branch, norm.weight, norm.variance_epsilon, dtype)

    def rotate(norm: Any, x_THS: Tensor, angles: list[Tensor]) -> Tensor:
        return functions.rotate(x_THS, *((norm.weight, norm.variance_epsilon) if norm else (None, 0.0)), *angles)

    def forward(
        layer: Any,
        projections: list[Callable[[Tensor], Sequence[Tensor]]],
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        curverl_attention: Attention,
        **_: object,
    ) -> Tensor:
        own, size = layer.self_attn, layer.self_attn.head_dim
        angles = [x.flatten(0, 1).float() for x in position_embeddings]
        residual, x = add_norm(layer.input_layernorm, hidden.flatten(0, 1).float())
        query, key, value = (part.unflatten(1, (-1, size)) for part in projections[0](x))
        query, key = (
            rotate(getattr(own, "q_norm", None), query, angles),
            rotate(getattr(own, "k_norm", None), key, angles),
        )
        attended = curverl_attention(
            Layer(own, own.scaling, None, getattr(own, "sliding_window", None)),
            *(part.unflatten(0, hidden.shape[:2]).transpose(1, 2) for part in (query, key, value)),
        )
        residual, x = add_norm(layer.post_attention_layernorm, residual, own.o_proj(attended.reshape(len(x), -1)))
        result: Tensor = residual + layer.mlp.down_proj(functions.swiglu(*projections[1](x)))
        return result.view(hidden.shape)

    forwards: dict[nn.Module, Callable[..., object]] = {
        layer: partial(forward, layer, [together(modules) for modules in siblings(layer)]) for layer in body.layers
    }
    return forwards | {body.norm: lambda hidden: add_norm(body.norm, hidden.flatten(0, 1))[1].view(hidden.shape)}
