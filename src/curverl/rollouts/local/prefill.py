"""Filling the cache with tokens that are known: a prompt's prefix, or a rollout that was set aside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curverl.models.network import Network
from curverl.models.prefixes import Piece, batches, packed_attention, run_pieces
from curverl.ops.attention import Layer
from curverl.ops.packed_attention import Span
from curverl.ops.transfer import upload
from curverl.rollouts.local.cache import PagedCache

_READ_SHARE = 4  # Earlier tokens that a pass reads back from the cache count as this much smaller than its own.


@dataclass(frozen=True)
class Stretch:
    """Tokens and their blocks. A rollout's own tokens stand behind a prefix."""

    tokens: Sequence[int]
    blocks: Sequence[int]
    prefix: "Stretch | None" = None

    @property
    def offset(self) -> int:
        return len(self.prefix.tokens) if self.prefix else 0


def prefill(network: Network, cache: PagedCache, stretches: Sequence[Stretch], pass_tokens: int) -> None:
    """Compute the stretches' keys and values into their blocks, `pass_tokens` at a time at most."""
    for are_own in False, True:
        chunks = [
            (stretch, range(start, min(start + pass_tokens, len(stretch.tokens))))
            for stretch in stretches
            if bool(stretch.prefix) == are_own
            for start in range(0, len(stretch.tokens), pass_tokens)
        ]
        for pack in batches(chunks, lambda c: len(c[1]) + (c[0].offset + c[1].start) // _READ_SHARE, pass_tokens):
            _fill(network, cache, pack, are_own)


def _fill(network: Network, cache: PagedCache, pack: list[tuple[Stretch, range]], are_own: bool) -> None:
    def slots(parts: list[tuple[Stretch, range]]) -> tuple[Tensor, Tensor, list[int]]:
        """The tokens' blocks, their places in them, and each part's length."""
        tokens = [np.arange(part.start, part.stop) for _, part in parts]
        blocks = [np.array(s.blocks, np.int64)[t // cache.block] for (s, _), t in zip(parts, tokens, strict=True)]
        both = upload(np.stack([np.concatenate(blocks), np.concatenate(tokens) % cache.block]), network.device)
        return both[0], both[1], [len(part) for _, part in parts]

    def read(store: Tensor, blocks: Tensor, places: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        return torch.split(store[blocks, :, places].transpose(0, 1)[None], lengths, 2)

    pieces = [Piece(s.tokens[part.start : part.stop], n, s.offset + part.start) for n, (s, part) in enumerate(pack)]
    packed = packed_attention(network, [Span(piece.prefix, piece.offset, [len(piece.tokens)]) for piece in pieces], {})
    new, earlier = slots(pack), slots([(stretch, range(part.start)) for stretch, part in pack])
    behind = slots([(stretch.prefix or stretch, range(stretch.offset)) for stretch, _ in pack])

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix_keys, keys, values = cache.of(layer.module, key, value)
        keys = keys if are_own else prefix_keys
        keys[new[0], :, new[1]], values[new[0], :, new[1]] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if any(piece.offset for piece in pieces):
            held_keys, held_values = (
                [torch.cat(pair, 2) for pair in zip(read(shared, *behind), read(own, *earlier), strict=True)]
                for shared, own in ((prefix_keys, keys), (values, values))
            )
            packed.prefixes = {layer.module: list(zip(held_keys, held_values, strict=True))}
        return packed(layer, query, key, value)

    run_pieces(network, pieces, attend)
