"""Passes over packed sequences, with each prompt computed once for all its rollouts.

A prompt's *prefix* is all of it but the last token. The prefix is computed once; every rollout starts from the
last token, so every predicted token comes from a rollout's own position.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from torch import Tensor

from curverl.models.network import Network
from curverl.ops.attention import Attention
from curverl.ops.native.attention import NativePackedAttention
from curverl.ops.packed_attention import PackedAttention, PrefixCache, Span

T = TypeVar("T")

_SHORT_SPAN = 64  # Sequences that fit in this many tokens together share one attention call.


def batches(items: Sequence[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Consecutive runs of at most `budget` in size. An item over the budget goes alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and used + size(item) > budget:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


@dataclass(frozen=True)
class Piece:
    """Tokens that continue prefix number `prefix`, which is `offset` tokens long."""

    tokens: Sequence[int]
    prefix: int = 0
    offset: int = 0


def packed_attention(
    network: Network, spans: list[Span], prefixes: PrefixCache, record: PrefixCache | None = None
) -> PackedAttention:
    return (NativePackedAttention if network.is_native else PackedAttention)(spans, prefixes, record)


def run_pieces(network: Network, pieces: Sequence[Piece], attention: Attention) -> Tensor:
    """The last hidden state of the pieces' tokens, end to end in one row."""
    tokens = [token for piece in pieces for token in piece.tokens]
    positions = [piece.offset + i for piece in pieces for i in range(len(piece.tokens))]
    return network.hidden(network.tensor([tokens]), network.tensor([positions]), attention)[0]


def read_prefixes(network: Network, prompts: Sequence[Sequence[int]]) -> PrefixCache:
    """The keys and values of each prompt's prefix."""
    pieces = [Piece(prompt[:-1]) for prompt in prompts]
    prefixes: PrefixCache = {}
    if any(piece.tokens for piece in pieces):
        spans = [Span(0, 0, [len(piece.tokens)]) for piece in pieces]
        run_pieces(network, pieces, packed_attention(network, spans, {}, record=prefixes))
    return prefixes


def continue_prefixes(network: Network, pieces: Sequence[Piece], prefixes: PrefixCache) -> Tensor:
    """The last hidden state of every token, shape (tokens, width)."""
    spans = [
        Span(prefix, offset, lengths)
        for (prefix, offset), run in groupby(pieces, lambda piece: (piece.prefix, piece.offset))
        for lengths in batches([len(piece.tokens) for piece in run], int, _SHORT_SPAN)
    ]
    return run_pieces(network, pieces, packed_attention(network, spans, prefixes))
