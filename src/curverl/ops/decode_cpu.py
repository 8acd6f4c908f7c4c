"""Attention for one new token a row, on a CPU: over the row's own tokens, and over its prefix with its siblings."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.ops import private
from curverl.ops.attention import Attention, Layer, Layout, StoresOf

_MASKED = -1e30  # Finite, so that a row which sees no prefix gets weight 0 and not NaN.


def attention(stores_of: StoresOf, layout: Layout) -> Attention:
    """Stores each row's new key and value, and attends over all that the row holds."""
    length_R, prefix_length_R, prefix_R = layout
    rows_SM, seat_R = _seats(prefix_R.tolist())
    rows, (prefixes, members) = len(length_R), rows_SM.shape
    row_width, prefix_width = int(length_R.max()) + 1, max(int(prefix_length_R.max()), 1)
    row_R, flash = torch.arange(rows), private.find(private.CPU_FLASH)

    @cache
    def biases(window: int | None, sharing: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        def bias(width: int, position_R: Tensor, count_R: Tensor) -> Tensor:
            column = torch.arange(width)
            visible = column < count_R[:, None]
            if window:
                visible &= position_R[:, None] - column < window
            return torch.where(visible, 0.0, _MASKED)

        own = bias(row_width, length_R, length_R + 1)[:, None, None]
        shared = bias(prefix_width, prefix_length_R + length_R, prefix_length_R)[rows_SM]
        return own, shared.repeat_interleave(sharing, 1)[:, None].to(dtype)

    @cache
    def bags(heads: int, sharing: int, row_tokens: int) -> tuple[Tensor, Tensor]:
        """Each query head's tokens in the flattened store, end to end, and where each head's begin."""
        first = (torch.arange(rows * heads) * row_tokens).repeat_interleave(sharing)
        return (first[:, None] + torch.arange(row_width)).flatten(), torch.arange(len(first)) * row_width

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values, *prefix_stores = stores_of(layer.module, key, value)
        keys[row_R, :, length_R], values[row_R, :, length_R] = key[:, :, 0], value[:, :, 0]
        # Query heads that share a key head go in as its query positions, so nothing is repeated.
        query = query.reshape(rows, key.shape[1], -1, query.shape[3])
        heads, sharing = query.shape[1:3]
        own_bias, prefix_bias = biases(layer.window, sharing, query.dtype)
        prefix_keys, prefix_values = (store[:prefixes, :, :prefix_width] for store in prefix_stores)
        by_prefix = query[rows_SM].transpose(1, 2).flatten(2, 3)
        shared, shared_mass = (
            x.reshape(prefixes, heads, members, sharing, -1).transpose(1, 2)[seat_R]
            for x in _partial(flash, layer, by_prefix, prefix_keys, prefix_values, prefix_bias)
        )
        # The prefix counts as one more key. For so few queries, summing rows beats a matrix product.
        scores = _scaled(layer, (keys[:rows, :, :row_width] @ query.mT).mT.contiguous().float()).add_(own_bias)
        weights = torch.cat([scores, shared_mass], -1).softmax(-1).to(values.dtype)
        tokens, starts = bags(heads, sharing, values.shape[2])
        own = F.embedding_bag(
            tokens, values.flatten(0, 2), starts, mode="sum", per_sample_weights=weights[..., :-1].flatten()
        )
        merged = own.view(shared.shape).addcmul_(shared, weights[..., -1:])
        return merged.reshape(rows, 1, heads * sharing, -1)

    return attend


def _seats(places: list[int]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Each of S prefixes' rows, padded to M with any row; and each row's place in that table."""
    members: list[list[int]] = [[] for _ in range(max(places) + 1)]
    seats = []
    for row, place in enumerate(places):
        seats.append((place, len(members[place])))
        members[place].append(row)
    width = max(map(len, members))
    padded = [rows + [0] * (width - len(rows)) for rows in members]
    return torch.tensor(padded), torch.tensor(seats).unbind(1)


def _partial(
    flash: Callable[..., Any] | None, layer: Layer, q: Tensor, k: Tensor, v: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its softmax's denominator."""
    if flash and not layer.softcap and k.shape[3] == v.shape[3]:
        output, mass = flash(q, k, v, attn_mask=bias, scale=layer.scale)
        return output, mass[..., None]
    scores = _scaled(layer, (q @ k.mT).float()) + bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1, keepdim=True)


def _scaled(layer: Layer, products: Tensor) -> Tensor:
    """In place."""
    if layer.softcap:
        return products.mul_(layer.scale / layer.softcap).tanh_().mul_(layer.softcap)
    return products.mul_(layer.scale)
