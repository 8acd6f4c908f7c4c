"""Attention on a CPU, in one call a layer: for a new token a row, and for packed sequences. It takes no soft cap."""

from typing import Any

import torch
from torch import Tensor

from curverl.ops.attention import Attention, Layer, Layout, StoresOf
from curverl.ops.native.build import call
from curverl.ops.packed_attention import PackedAttention

BLOCK = 32  # tokens of a block of the cache, whose keys are all stored transposed


def _shape(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int, int, int, float]:
    """Each has heads on axis 1, and their size last."""
    heads, size = key.shape[1], key.shape[-1]
    if layer.softcap or key.shape != value.shape or query.shape[-1] != size or query.shape[1] % heads:
        raise ValueError("the kernel takes heads of one size, and no soft cap")
    return heads, query.shape[1] // heads, size, layer.window or 0, float(layer.scale)


def decoding(stores_of: StoresOf, layout: Layout) -> Attention:
    """Stores each row's new key and value, and attends over all that the row holds.

    The members of `layout` are columns of one matrix.
    """

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores, out = stores_of(layer.module, key, value), value.new_empty(len(query), 1, *query.shape[1::2])
        call(
            "decode", value.dtype, len(query), *_shape(layer, query, key, value), layout.length_R.stride(0), *layout,
            *(x.contiguous() for x in (query, key, value)), stores.keys, stores.values, out,
        )  # fmt: skip
        return out

    return attend


class NativePackedAttention(PackedAttention):
    def _attended(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The keys of the prefixes that are read go behind the pack's own, once each."""
        starts, table, at, end = dict[int, int](), [], 0, query.shape[2]
        for span in self.spans:
            if span.offset and span.prefix not in starts:
                starts[span.prefix], end = end, end + span.offset
            for length in span.lengths:
                table.append((at, length, starts.get(span.prefix, 0), span.offset))
                at += length
        pairs = [(key, value), *(self.prefixes[layer.module][prefix] for prefix in starts)]
        keys, values = (torch.cat([x.transpose(1, 2) for x in own], 1).squeeze(0) for own in zip(*pairs, strict=True))
        if (at, end) != (query.shape[2], len(keys)):
            raise ValueError("the spans do not fit the tokens")
        queries = query.transpose(1, 2).squeeze(0)
        out: Tensor = _Packed.apply(layer, torch.tensor(table), queries, keys, values)  # type: ignore[no-untyped-call]
        return out[None]


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, pieces: Tensor, *qkv: Tensor) -> Tensor:
        query, key, value = (x.contiguous() for x in qkv)
        out, log_mass = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.shape = len(pieces), *_shape(layer, query, key, value), pieces
        call("attend", query.dtype, *ctx.shape, query, key, value, out, log_mass)
        ctx.save_for_backward(query, key, value, out, log_mass)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        by_query, (by_key, by_value) = torch.empty_like(query), key.new_zeros(2, *key.shape, dtype=torch.float32)
        call("attend_backward", query.dtype, *ctx.shape, *saved, grads[0].contiguous(), by_query, by_key, by_value)
        return None, None, by_query, by_key, by_value
