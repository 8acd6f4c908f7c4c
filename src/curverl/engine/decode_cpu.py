"""Attention for one new token a row, on a CPU: over the row's own tokens, and over its stem with its siblings."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.engine.cache import Cache, Layout
from curverl.engine.network import Attention, Layer

_MASKED = -1e30  # Finite, so that a row which sees no stem gets weight 0 and not NaN.
_FLASH: Callable[..., tuple[Tensor, Tensor]] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attention(stored: Cache, layout: Layout) -> Attention:
    length_R, stem_length_R, stem_R = layout
    rows_SM, seat_R = _seats(stem_R.tolist())
    rows, (stems, members) = len(length_R), rows_SM.shape
    row_width, stem_width = int(length_R.max()) + 1, max(int(stem_length_R.max()), 1)
    row_R = torch.arange(rows)

    @cache
    def biases(window: int | None, sharing: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        def bias(width: int, position_R: Tensor, count_R: Tensor) -> Tensor:
            column = torch.arange(width)
            visible = column < count_R[:, None]
            if window:
                visible &= position_R[:, None] - column < window
            return torch.where(visible, 0.0, _MASKED)

        own = bias(row_width, length_R, length_R + 1)[:, None, None]
        shared = bias(stem_width, stem_length_R + length_R, stem_length_R)[rows_SM]
        return own, shared.repeat_interleave(sharing, 1)[:, None].to(dtype)

    @cache
    def bags(heads: int, sharing: int, row_tokens: int) -> tuple[Tensor, Tensor]:
        """Each query head's tokens in the flattened store, end to end, and where each head's begin."""
        first = (torch.arange(rows * heads) * row_tokens).repeat_interleave(sharing)
        return (first[:, None] + torch.arange(row_width)).flatten(), torch.arange(len(first)) * row_width

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values, *stem_stores = stored.of(layer.module, key, value)
        keys[row_R, :, length_R], values[row_R, :, length_R] = key[:, :, 0], value[:, :, 0]
        # Query heads that share a key head go in as its query positions, so nothing is repeated.
        query = query.reshape(rows, key.shape[1], -1, query.shape[3])
        heads, sharing = query.shape[1:3]
        own_bias, stem_bias = biases(layer.window, sharing, query.dtype)
        stem_keys, stem_values = (store[:stems, :, :stem_width] for store in stem_stores)
        by_stem = query[rows_SM].transpose(1, 2).flatten(2, 3)
        shared, shared_mass = (
            x.reshape(stems, heads, members, sharing, -1).transpose(1, 2)[seat_R]
            for x in _partial(layer, by_stem, stem_keys, stem_values, stem_bias)
        )
        # The stem counts as one more key. For so few queries, summing rows beats a matrix product.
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
    """Each of S stems' rows, padded to M with any row; and each row's place in that table."""
    members: list[list[int]] = [[] for _ in range(max(places) + 1)]
    seats = []
    for row, place in enumerate(places):
        seats.append((place, len(members[place])))
        members[place].append(row)
    width = max(map(len, members))
    padded = [rows + [0] * (width - len(rows)) for rows in members]
    return torch.tensor(padded), torch.tensor(seats).unbind(1)


def _partial(layer: Layer, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its softmax's denominator."""
    if not layer.softcap and k.shape[3] == v.shape[3]:
        output, mass = _FLASH(q, k, v, attn_mask=bias, scale=layer.scale)
        return output, mass[..., None]
    scores = _scaled(layer, (q @ k.mT).float()) + bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1, keepdim=True)


def _scaled(layer: Layer, products: Tensor) -> Tensor:
    """In place."""
    if layer.softcap:
        return products.mul_(layer.scale / layer.softcap).tanh_().mul_(layer.softcap)
    return products.mul_(layer.scale)
