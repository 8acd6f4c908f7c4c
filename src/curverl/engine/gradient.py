"""The policy gradient with each prompt computed once, forward and backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curverl.engine.head import Head
from curverl.engine.kernels import accumulating_linears, lean_adapters, lean_norms, recomputed_layers, sparse_embeddings
from curverl.engine.network import Network
from curverl.engine.objective import Branches, Completion, Objective
from curverl.engine.packing import Piece, StemCache, batches, continue_stems, read_stems

# Larger packs gain little for their memory.
_FULL_PACK = {"cpu": 832, "cuda": 16_384}


def shared_prompt_pass(
    network: Network, groups: Sequence[Branches], temperature: float, objective: Objective | None, budget: int
) -> list[Tensor]:
    """Each completion's log-probabilities, in order. An objective's gradient is added to the parameters'.

    Activations are held for `budget` tokens at most. Where a prompt and one completion exceed that, layers
    are recomputed in the backward pass instead.
    """
    head = Head(network, temperature, objective)
    logprobs: list[Tensor] = []
    # Stems take the share of the budget that they have of the tokens, so both passes run on full packs.
    prompt_tokens = sum(len(group.prompt) for group in groups)
    completion_tokens = sum(len(c.tokens) for group in groups for c in group.completions)
    full_pack = _FULL_PACK[network.device.type]
    stem_budget = min(budget, 2 * full_pack) * prompt_tokens // max(1, prompt_tokens + completion_tokens)
    with (
        network.own_attention(),
        accumulating_linears(network),
        lean_adapters(network),
        lean_norms(network),
        torch.set_grad_enabled(objective is not None),
        sparse_embeddings(network),
    ):
        for chunk in batches(groups, lambda group: len(group.prompt), stem_budget):
            logprobs += _chunk_pass(network, head, chunk, budget, full_pack)
    return logprobs


def _chunk_pass(network: Network, head: Head, groups: list[Branches], budget: int, full_pack: int) -> list[Tensor]:
    training = head.objective is not None
    members = [(stem, group, c) for stem, group in enumerate(groups) for c in group.completions]
    room = budget - sum(len(group.prompt) - 1 for group in groups)
    logprobs: list[Tensor] = []

    def size(member: tuple[int, Branches, Completion]) -> int:
        """On a GPU, each completion also holds a copy of its stem's keys and values."""
        _, group, completion = member
        return len(completion.tokens) + (len(group.prompt) // 16 if network.device.type == "cuda" else 0)

    with recomputed_layers(network, training and max(len(c.tokens) for _, _, c in members) > room):
        stems = read_stems(network, [group.prompt for group in groups])
        # Cut the graph at the stems' keys and values, where the completions' gradients then collect.
        cut: StemCache = {layer: [(_leaf(key), _leaf(value)) for key, value in pairs] for layer, pairs in stems.items()}
        for pack in batches(members, size, min(room, full_pack)):
            pieces = [Piece([g.prompt[-1], *c.tokens[:-1]], stem, len(g.prompt) - 1) for stem, g, c in pack]
            hidden = continue_stems(network, pieces, cut)
            logp, hidden_grad = head.run(hidden, [c for _, _, c in pack])
            logprobs += logp.split([len(piece.tokens) for piece in pieces])
            if training:
                hidden.backward(hidden_grad)
        if ends := [(x, leaf.grad) for x, leaf in zip(_flat(stems), _flat(cut), strict=True) if leaf.grad is not None]:
            torch.autograd.backward([x for x, _ in ends], [grad for _, grad in ends])
    return logprobs


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _flat(stems: StemCache) -> list[Tensor]:
    return [x for pairs in stems.values() for pair in pairs for x in pair]
