"""What a model's memory depends on. A model on the meta device tells all of it."""

import heapq
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from curverl.models.limits import layer_configs
from curverl.models.placement import linear_weights

_THREAD_HEAP_BYTES = 1 << 26


@dataclass(frozen=True)
class Sizes:
    """Counts of weights, with a tied one counted once, and then what a token takes in bytes."""

    itemsize: int  # of the arithmetic, and of a frozen weight
    frozen: int
    trained: tuple[int, ...]  # of each tensor; these are fp32
    is_adapted: bool
    linear: int  # in linear layers, the head among them and no adapter
    parkable: int  # trained, and read by sampling only as a 16-bit copy
    other_matrices: int  # trained, and cast by autocast, which keeps the copy: experts, mostly
    small: int  # in tensors that the heap of a loading thread keeps once they are freed
    head: int
    vocabulary: int
    is_plain: bool  # It has layers that the fast paths do not take.
    caps_logits: bool
    cache_token: int
    activation_token: int  # kept for the backward pass
    layer_token: int  # the largest layer's share of that
    input_token: int  # the layers' inputs, which are all that recomputing keeps

    @classmethod
    def of(cls, policy: PreTrainedModel, dtype: torch.dtype) -> "Sizes":
        """`policy` may be a peft model. `dtype` is that of the arithmetic."""
        model = policy.get_base_model() if hasattr(policy, "get_base_model") else policy
        config, head, is_adapted = model.config.get_text_config(), model.get_output_embeddings(), model is not policy
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        linear = {module.weight for module in model.modules() if type(module) is torch.nn.Linear}
        tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        layers = layer_configs(config)
        activations = [_activation_bytes(layer, dtype.itemsize) for layer in layers]
        return cls(
            itemsize=dtype.itemsize,
            frozen=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            trained=tuple(weight.numel() for weight in trained),
            is_adapted=is_adapted,
            linear=sum(weight.numel() for weight in linear if not (is_adapted and weight.requires_grad)),
            parkable=0 if is_adapted else sum(weight.numel() for weight in linear_weights(model)),
            other_matrices=sum(w.numel() for w in set(trained) - linear - tables if w.ndim > 1),
            small=sum(w.numel() for w in model.parameters() if 4 * w.numel() < _THREAD_HEAP_BYTES),
            head=head.weight.numel(),
            vocabulary=len(head.weight),
            is_plain=bool(set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}),
            caps_logits=bool(getattr(config, "final_logit_softcapping", None)),
            cache_token=sum(_attention(layer)[1] for layer in layers) * dtype.itemsize,
            activation_token=sum(activations),
            layer_token=max(activations),
            input_token=sum(4 * _largest(layer, "hidden_size") for layer in layers),
        )

    def largest_shard(self, processes: int) -> int:
        """The most weights whose optimiser state one process holds. Whole tensors go to the emptiest, largest first."""
        shards = [0] * min(processes, len(self.trained) or 1)
        for size in sorted(self.trained, reverse=True):
            heapq.heapreplace(shards, shards[0] + size)
        return max(shards)


def _attention(layer: PreTrainedConfig) -> tuple[int, int]:
    """The numbers in a token's queries, and in its keys and values together."""
    heads = _largest(layer, "num_attention_heads") or 1
    key = _largest(layer, "qk_head_dim") or _largest(layer, "head_dim") or _largest(layer, "hidden_size") // heads
    value = _largest(layer, "v_head_dim") or key
    return heads * key, (_largest(layer, "num_key_value_heads") or heads) * (key + value)


def _activation_bytes(layer: PreTrainedConfig, itemsize: int) -> int:
    width, (queries, cached) = _largest(layer, "hidden_size"), _attention(layer)
    inner = 4 * (_largest(layer, "intermediate_size") or 4 * width)
    if experts := _largest(layer, "num_experts_per_tok"):
        # Each expert that a token visits also keeps its input and its output.
        routed = experts * (4 * _largest(layer, "moe_intermediate_size") or inner) + experts * 2 * width
        inner = max(inner, routed + 4 * _largest(layer, "shared_expert_intermediate_size"))
    # The residual stream is in fp32, and each of two norms keeps it and hands on its result.
    return (inner + 4 * queries + 2 * cached + 2 * width) * itemsize + 2 * width * 4


def _largest(config: object, key: str) -> int:
    """Some configs list a size for each layer."""
    value = getattr(config, key, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)
