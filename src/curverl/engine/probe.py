"""The start-up check that the fast paths compute what the stock forward pass computes."""

from contextlib import nullcontext

import torch

from curverl.engine.gradient import shared_prompt_pass
from curverl.engine.network import Layer, Network
from curverl.engine.objective import Branches, Completion
from curverl.engine.plain import plain_pass
from curverl.engine.rollouts import Decoding, Endings, Request
from curverl.engine.sampler import SharedPromptSampler
from curverl.engine.widening import widened

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # on the mean difference of log-probabilities


def fast_path_obstacle(network: Network, endings: Endings) -> str | None:
    """Why the fast paths cannot serve this model, or None if they can."""
    kinds = set(getattr(network.config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(other))} layers"
    stored = Network(network.model, network.head.weight.dtype)
    try:
        layers = _layers(stored)
        if len(layers) < network.config.num_hidden_layers or getattr(network.model, "_is_stateful", False):
            return "not all of its layers are standard attention"
        # A window too wide for the comparison below to reach must be one that we are told of.
        windowed = "sliding_attention" in kinds if kinds else getattr(network.config, "sliding_window", None)
        if windowed and not any(layer.window for layer in layers):
            return "it applies its sliding window in its own way"
        # Always in fp32, since bf16's rounding would hide a wrong formula.
        with widened(network.model) if stored.dtype != torch.float32 else nullcontext():
            gaps = {torch.float32: _gap(Network(network.model, torch.float32), endings)}
        # bf16 weights take other code, and a GPU has other kernels for bf16.
        if network.dtype != torch.float32 and (network.device.type == "cuda" or stored.dtype != torch.float32):
            gaps[network.dtype] = _gap(network, endings)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Foreign model code can fail in any way on packed input.
        return f"it does not run on packed input ({type(error).__name__}: {error})"
    for dtype, gap in gaps.items():
        if not gap <= _TOLERANCE[dtype]:
            return f"its log-probabilities differ from the stock forward pass by {gap:.2g}"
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


def _gap(network: Network, endings: Endings) -> float:
    text = endings.tokenizer.encode("Add 12 and 30, then take 7 away. What is left?")
    text = [token % network.vocabulary for token in (*text, *range(9))]  # A small vocabulary may hold none of that.
    requests = [Request(prompt, (n,), range(2)) for n, prompt in enumerate((text[:9], text[:5]))]
    groups = [Branches(request.prompt, []) for request in requests]
    for rollout in SharedPromptSampler(network, endings, 64).sample(requests, Decoding(max_new_tokens=3)):
        groups[rollout.request].completions.append(Completion(rollout.tokens, sampled_logprobs=rollout.logprobs))
    stock = torch.cat(plain_pass(network, groups, 1.0, None, 64))
    packed = torch.cat(shared_prompt_pass(network, groups, 1.0, None, 64))
    sampled = [logprob for group in groups for c in group.completions for logprob in c.sampled_logprobs]
    fast = torch.stack([packed, network.tensor(sampled, torch.float32)])
    return float((fast - stock).abs().mean(1).max())
