"""The policy gradient with each prompt computed once, forward and backward."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from curverl.learner.batch import Completion, Objective, Sequences, token_terms
from curverl.models import patches
from curverl.models.network import Network
from curverl.models.prefixes import Piece, batches, continue_prefixes, read_prefixes
from curverl.ops.head import Head
from curverl.ops.packed_attention import PrefixCache

_CHUNK_LOGITS = {"cpu": 41_000_000, "cuda": 320_000_000}
# Larger packs gain little for their memory.
_FULL_PACK = {"cpu": 832, "cuda": 16_384}


def shared_prefix_pass(
    network: Network, groups: Sequence[Sequences], temperature: float, objective: Objective | None, budget: int
) -> list[Tensor]:
    """Each completion's log-probabilities, in order. An objective's gradient is added to the parameters'.

    Activations are held for `budget` tokens at most. Where a prompt and one completion exceed that, layers
    are recomputed in the backward pass instead.
    """
    head = Head(network.head, network.products(), network.logit_cap, temperature, network.is_native)
    logprobs: list[Tensor] = []
    # Prefixes take the share of the budget that they have of the tokens, so both passes run on full packs.
    prompt_tokens = sum(len(group.prompt) for group in groups)
    completion_tokens = sum(len(c.tokens) for group in groups for c in group.completions)
    full_pack = _FULL_PACK[network.device.type]
    prefix_budget = min(budget, 2 * full_pack) * prompt_tokens // max(1, prompt_tokens + completion_tokens)
    with (
        network.own_attention(),
        patches.applied(patches.for_gradient(network)),
        torch.set_grad_enabled(objective is not None),
        patches.sparse_embeddings(network),
    ):
        for chunk in batches(groups, lambda group: len(group.prompt), prefix_budget):
            logprobs += _chunk_pass(network, head, objective, chunk, budget, full_pack)
    return logprobs


def _chunk_pass(
    network: Network, head: Head, objective: Objective | None, groups: list[Sequences], budget: int, full_pack: int
) -> list[Tensor]:
    training = objective is not None
    members = [(prefix, group, c) for prefix, group in enumerate(groups) for c in group.completions]
    room = budget - sum(len(group.prompt) - 1 for group in groups)
    logprobs: list[Tensor] = []

    def size(member: tuple[int, Sequences, Completion]) -> int:
        """On a GPU, each completion also holds a copy of its prefix's keys and values."""
        _, group, completion = member
        return len(completion.tokens) + (len(group.prompt) // 16 if network.device.type == "cuda" else 0)

    is_tight = training and max(len(c.tokens) for _, _, c in members) > room
    with patches.applied(patches.recomputed_layers(network) if is_tight else {}):
        prefixes = read_prefixes(network, [group.prompt for group in groups])
        # Cut the graph at the prefixes' keys and values, where the completions' gradients then collect.
        cut: PrefixCache = {
            layer: [(_leaf(key), _leaf(value)) for key, value in pairs] for layer, pairs in prefixes.items()
        }
        for pack in batches(members, size, min(room, full_pack)):
            pieces = [Piece([g.prompt[-1], *c.tokens[:-1]], prefix, len(g.prompt) - 1) for prefix, g, c in pack]
            hidden = continue_prefixes(network, pieces, cut)
            logp, hidden_grad = _head_pass(network, head, objective, hidden, [c for _, _, c in pack])
            logprobs += logp.split([len(piece.tokens) for piece in pieces])
            if training:
                hidden.backward(hidden_grad)
        if ends := [
            (x, leaf.grad) for x, leaf in zip(_flat(prefixes), _flat(cut), strict=True) if leaf.grad is not None
        ]:
            torch.autograd.backward([x for x, _ in ends], [grad for _, grad in ends])
    return logprobs


def _head_pass(
    network: Network, head: Head, objective: Objective | None, hidden_TD: Tensor, completions: list[Completion]
) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the gradient of `hidden_TD`, a few tokens' logits at a time."""
    target_T = network.tensor([token for completion in completions for token in completion.tokens])
    terms_T4 = token_terms(network, completions)
    logp_T, grad_TD = torch.empty_like(terms_T4[:, 0]), torch.empty_like(hidden_TD)
    chunks = -(-len(target_T) * network.vocabulary // _CHUNK_LOGITS[network.device.type])
    columns = (column.tensor_split(chunks) for column in (hidden_TD.detach(), target_T, terms_T4, logp_T, grad_TD))
    for hidden, target, terms, logp_out, grad_out in zip(*columns, strict=True):
        derivatives = partial(_derivatives, objective, terms) if objective else None
        logp, grad = head.run(hidden, target, derivatives, bool(objective and objective.loss.needs_entropy))
        logp_out.copy_(logp)
        if grad is not None:
            grad_out.copy_(grad)
    return logp_T, grad_TD


@torch.enable_grad()
def _derivatives(
    objective: Objective, terms_T4: Tensor, logp_T: Tensor, entropy_T: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    inputs = [x.detach().requires_grad_() for x in (logp_T, entropy_T) if x is not None]
    value = objective.value(inputs[0], None if entropy_T is None else inputs[1], terms_T4)
    by_logp_T, *by_entropy = torch.autograd.grad(value, inputs, materialize_grads=True)
    return by_logp_T, by_entropy[0] if by_entropy else None


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _flat(prefixes: PrefixCache) -> list[Tensor]:
    return [x for pairs in prefixes.values() for pair in pairs for x in pair]
