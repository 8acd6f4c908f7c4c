"""Many sequences in one row without padding, each attending to its own shared prompt.

A prompt's *stem* is all of it but the last token. The stem is computed once; every rollout starts from the
last token, so every predicted token comes from a rollout's own position.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor, nn

from curverl.engine.masked import masked_attention
from curverl.engine.network import Layer, Network

T = TypeVar("T")

# For each layer, the (keys, values) of each stem.
StemCache = dict[nn.Module, list[tuple[Tensor, Tensor]]]

_SHORT_SPAN = 64  # Sequences that fit in this many tokens together share one attention call.
_QUERY_BLOCK = 256  # Masked kernels skip no work, so queries go in blocks that leave out later keys.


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
    """Tokens that continue stem number `stem`, which is `offset` tokens long."""

    tokens: Sequence[int]
    stem: int = 0
    offset: int = 0


@dataclass
class _Span:
    """Pieces of one stem that attend in one call."""

    stem: int
    offset: int
    lengths: list[int]
    biases: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)

    def bias(self, start: int, query: Tensor, window: int | None) -> Tensor:
        """The additive mask of the queries from `start` on, made once for all layers."""
        if (start, window) not in self.biases:
            lengths = torch.tensor([self.offset, *self.lengths])
            owner = torch.arange(len(lengths)).repeat_interleave(lengths)
            position = torch.cat([torch.arange(self.offset), *(self.offset + torch.arange(n) for n in self.lengths)])
            first, end = self.offset + start, self.offset + start + query.shape[2]
            distance = position[first:end, None] - position[:end]
            visible = (distance >= 0) & ((owner[:end] == 0) | (owner[first:end, None] == owner[:end]))
            if window:
                visible &= distance < window
            self.biases[start, window] = torch.where(visible, 0.0, -torch.inf).to(query)
        return self.biases[start, window]


class _PackedAttention:
    def __init__(self, spans: list[_Span], stems: StemCache, record: StemCache | None) -> None:
        self.spans, self.stems, self.record = spans, stems, record
        self.sizes = [sum(span.lengths) for span in spans]
        self._bounds: Tensor | None = None

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = list(zip(key.split(self.sizes, 2), value.split(self.sizes, 2), strict=True))
        if self.record is not None:
            self.record.setdefault(layer.module, own)  # A recomputed layer calls again.
        if _fits_flash(layer, key, value):
            return self._flash(layer, query, key, value)
        outputs = []
        for span, q, (k, v) in zip(self.spans, query.split(self.sizes, 2), own, strict=True):
            if span.offset:
                stem_k, stem_v = self.stems[layer.module][span.stem]
                k, v = torch.cat([stem_k, k], 2), torch.cat([stem_v, v], 2)
            if q.shape[2]:
                outputs += [block.transpose(1, 2) for block in _attend(layer, span, q, k, v)]
        return torch.cat(outputs, 1)

    def _flash(self, layer: Layer, query: Tensor, *own: Tensor) -> Tensor:
        """One call for the pack, in which each piece has a copy of its stem before its own keys and values."""
        pieces = [(span, length) for span in self.spans for length in span.lengths if length]
        lengths, widths = [n for _, n in pieces], [span.offset + n for span, n in pieces]
        if self._bounds is None:
            self._bounds = torch.tensor([[0, *lengths], [0, *widths]]).cumsum(1).to(query.device, torch.int32)
        joined = []
        for which, x in enumerate(own):
            parts = []
            for (span, _), part in zip(pieces, x.split(lengths, 2), strict=True):
                parts += [self.stems[layer.module][span.stem][which], part] if span.offset else [part]
            joined.append(torch.cat(parts, 2))
        most_queries = max(2, *lengths)  # At 1, the kernel takes a shortcut that is meant for decoding.
        window = {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}
        output: Tensor = torch.ops.aten._flash_attention_forward(
            *(x.squeeze(0).transpose(0, 1) for x in (query, *joined)), *self._bounds, most_queries, max(widths),
            dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=layer.scale, **window,
        )[0]  # fmt: skip
        return output[None]


def _fits_flash(layer: Layer, key: Tensor, value: Tensor) -> bool:
    size = key.shape[3]
    if not key.is_cuda or key.dtype != torch.bfloat16 or layer.softcap or size != value.shape[3]:
        return False
    return size % 8 == 0 and size <= 256 and torch.cuda.get_device_capability(key.device) >= (8, 0)


def _attend(layer: Layer, span: _Span, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
    start = 0
    for block in q.split(_QUERY_BLOCK, 2):
        bias = span.bias(start, block, layer.window)
        start += block.shape[2]
        yield masked_attention(layer, block, k[:, :, : span.offset + start], v[:, :, : span.offset + start], bias)


def _forward(network: Network, pieces: Sequence[Piece], attention: _PackedAttention) -> Tensor:
    tokens = [token for piece in pieces for token in piece.tokens]
    positions = [piece.offset + i for piece in pieces for i in range(len(piece.tokens))]
    return network.hidden(network.tensor([tokens]), network.tensor([positions]), attention)[0]


def read_stems(network: Network, prompts: Sequence[Sequence[int]]) -> StemCache:
    pieces = [Piece(prompt[:-1]) for prompt in prompts]
    stems: StemCache = {}
    if any(piece.tokens for piece in pieces):
        spans = [_Span(0, 0, [len(piece.tokens)]) for piece in pieces]
        _forward(network, pieces, _PackedAttention(spans, {}, record=stems))
    return stems


def continue_stems(network: Network, pieces: Sequence[Piece], stems: StemCache) -> Tensor:
    """The last hidden state of every token, shape (tokens, width)."""
    spans = [
        _Span(stem, offset, lengths)
        for (stem, offset), run in groupby(pieces, lambda piece: (piece.stem, piece.offset))
        for lengths in batches([len(piece.tokens) for piece in run], int, _SHORT_SPAN)
    ]
    return _forward(network, pieces, _PackedAttention(spans, stems, record=None))
