"""Attention over many sequences in one row without padding, each of which continues a shared prefix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from curverl.ops import private
from curverl.ops.attention import Layer
from curverl.ops.masked_attention import masked_attention
from curverl.ops.transfer import upload

# For each layer, the (keys, values) of each prefix.
PrefixCache = dict[nn.Module, list[tuple[Tensor, Tensor]]]

_QUERY_BLOCK = 256  # Masked kernels skip no work, so queries go in blocks that leave out later keys.


@dataclass
class Span:
    """Pieces of one prefix that attend in one call."""

    prefix: int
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
            self.biases[start, window] = torch.where(upload(visible, query.device), 0.0, -torch.inf).to(query.dtype)
        return self.biases[start, window]


class PackedAttention:
    """The row holds `spans` end to end. With `record`, each layer's own keys and values are kept there."""

    def __init__(self, spans: list[Span], prefixes: PrefixCache, record: PrefixCache | None) -> None:
        self.spans, self.prefixes, self.record = spans, prefixes, record
        self.sizes = [sum(span.lengths) for span in spans]
        self._bounds: Tensor | None = None

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.record is not None:
            self.record.setdefault(layer.module, self._by_span(key, value))  # A recomputed layer calls again.
        return self._attended(layer, query, key, value)

    def _by_span(self, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(key.split(self.sizes, 2), value.split(self.sizes, 2), strict=True))

    def _attended(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if _fits_flash(layer, key, value) and (flash := private.find(private.CUDA_FLASH)):
            return self._flash(flash, layer, query, key, value)
        outputs = []
        for span, q, (k, v) in zip(self.spans, query.split(self.sizes, 2), self._by_span(key, value), strict=True):
            if span.offset:
                prefix_k, prefix_v = self.prefixes[layer.module][span.prefix]
                k, v = torch.cat([prefix_k, k], 2), torch.cat([prefix_v, v], 2)
            if q.shape[2]:
                outputs += [block.transpose(1, 2) for block in _attend(layer, span, q, k, v)]
        return torch.cat(outputs, 1)

    def _flash(self, flash: Callable[..., Any], layer: Layer, query: Tensor, *own: Tensor) -> Tensor:
        """One call for the pack, in which each piece has a copy of its prefix before its own keys and values."""
        pieces = [(span, length) for span in self.spans for length in span.lengths if length]
        lengths, widths = [n for _, n in pieces], [span.offset + n for span, n in pieces]
        if self._bounds is None:
            self._bounds = upload(torch.tensor([[0, *lengths], [0, *widths]]).cumsum(1).int(), query.device)
        joined = []
        for which, x in enumerate(own):
            parts = []
            for (span, _), part in zip(pieces, x.split(lengths, 2), strict=True):
                parts += [self.prefixes[layer.module][span.prefix][which], part] if span.offset else [part]
            joined.append(torch.cat(parts, 2))
        most_queries = max(2, *lengths)  # At 1, the kernel takes a shortcut that is meant for decoding.
        window = {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}
        output: Tensor = flash(
            *(x.squeeze(0).transpose(0, 1) for x in (query, *joined)), *self._bounds, most_queries, max(widths),
            dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=layer.scale, **window,
        )[0]  # fmt: skip
        return output[None]


def _fits_flash(layer: Layer, key: Tensor, value: Tensor) -> bool:
    size = key.shape[3]
    if not key.is_cuda or key.dtype == torch.float32 or layer.softcap or size != value.shape[3]:
        return False
    return size % 8 == 0 and size <= 256 and torch.cuda.get_device_capability(key.device) >= (8, 0)


def _attend(layer: Layer, span: Span, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
    start = 0
    for block in q.split(_QUERY_BLOCK, 2):
        bias = span.bias(start, block, layer.window)
        start += block.shape[2]
        yield masked_attention(layer, block, k[:, :, : span.offset + start], v[:, :, : span.offset + start], bias)
