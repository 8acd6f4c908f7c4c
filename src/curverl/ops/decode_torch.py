"""Attention for one new token a row, in torch's own operations: for a CPU, and for a GPU on which Triton cannot run.

A row attends over its own blocks where they lie, and over its prefix together with its siblings. For so few queries,
summing a store's rows by weight beats a matrix product; so in a row's own blocks, the keys are stored transposed.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.ops import private
from curverl.ops.attention import Attention, Layer, Layout, StoresOf
from curverl.ops.head import soft_cap
from curverl.ops.transfer import upload

_MASKED = -1e30  # Finite, so that a row which sees no prefix gets weight 0 and not NaN.


class _Own(NamedTuple):
    """Indices into the rows' own tokens, for all layers of one shape."""

    new: tuple[Tensor, Tensor]  # the block and the place of each row's new token
    keys: tuple[Tensor, Tensor]  # a bag for each query head and block, of that block's rows
    values: tuple[Tensor, Tensor]  # a bag for each query head, of its tokens


class _Shared(NamedTuple):
    """Indices into the S prefixes."""

    blocks: Tensor  # by prefix and head, among the store's (blocks x heads)
    queries: Tensor  # by prefix, head and member, among the (rows x heads)
    results: Tensor  # the way back


def attention(stores_of: StoresOf, layout: Layout) -> Attention:
    """Stores each row's new key and value, and attends over all that the row holds. `layout` is on the host."""
    rows, prefix_width = len(layout.length_R), max(int(layout.prefix_length_R.max()), 1)
    width, (rows_SM, seat_R) = int(layout.length_R.max()) + 1, _seats(layout.prefix_blocks_RP[:, 0].numpy())
    own_of, shared_of = cache(partial(_own, layout, width)), cache(partial(_shared, layout, rows_SM, seat_R))

    @cache
    def biases(window: int | None, sharing: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        def bias(width: int, position_R: Tensor, count_R: Tensor) -> Tensor:
            column = torch.arange(width, device=device)
            visible = column < count_R[:, None]
            if window:
                visible &= position_R[:, None] - column < window
            return torch.where(visible, 0.0, _MASKED)

        length_R, prefix_length_R, members = (upload(x, device) for x in (*layout[:2], rows_SM))
        shared = bias(prefix_width, prefix_length_R + length_R, prefix_length_R)[members]
        # The CPU's kernel wants the queries' type, in which the mask must stay finite.
        shared = shared.clamp_min(torch.finfo(dtype).min).to(dtype) if shared.is_cpu else shared
        return bias(width, length_R, length_R + 1)[:, None, None], shared.repeat_interleave(sharing, 1)[:, None]

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix_keys, keys, values = stores_of(layer.module, key, value)
        (_, heads, block, size), device = keys.shape, keys.device
        # Query heads that share a key head go in as its query positions, so nothing is repeated.
        query = query.reshape(rows, heads, -1, size)
        sharing = query.shape[2]
        own, by_prefix = own_of(heads, sharing, block, size, device), shared_of(heads, block, device)
        own_bias, prefix_bias = biases(layer.window, sharing, query.dtype, device)
        keys[own.new[0], :, own.new[1]], values[own.new[0], :, own.new[1]] = key[:, :, 0], value[:, :, 0]

        q, k, v = (
            x.flatten(0, 1).index_select(0, index).view(len(rows_SM), heads, -1, x.shape[3])
            for x, index in ((query, by_prefix.queries), (prefix_keys, by_prefix.blocks), (values, by_prefix.blocks))
        )
        shared, shared_mass = (
            x.reshape(len(by_prefix.queries), -1).index_select(0, by_prefix.results).view(rows, heads, sharing, -1)
            for x in _partial(layer, q, k[:, :, :prefix_width], v[:, :, :prefix_width], prefix_bias)
        )
        by_block = (query * layer.scale)[:, :, :, None].expand(-1, -1, -1, -(-width // block), -1)
        products = _summed(keys.mT, *own.keys, by_block).view(rows, heads, sharing, -1)[..., :width]
        # The prefix counts as one more key.
        scores = torch.cat([soft_cap(products.float(), layer.softcap).add_(own_bias), shared_mass], -1)
        weights = scores.softmax(-1).to(values.dtype)
        merged = _summed(values, *own.values, weights[..., :-1]).view(shared.shape).addcmul_(shared, weights[..., -1:])
        return merged.view(rows, 1, heads * sharing, -1)

    return attend


def _summed(store: Tensor, members: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(members, store.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.flatten())


def _own(layout: Layout, width: int, heads: int, sharing: int, block: int, size: int, device: torch.device) -> _Own:
    count = partial(torch.arange, device=device, dtype=torch.int32)
    length_R, table_RW = upload(layout.length_R, device), upload(layout.blocks_RW[:, : -(-width // block)], device)
    place_RHSW1 = (table_RW.int()[:, None] * heads + count(heads)[:, None])[:, :, None, :, None]
    place_RHSW1 = place_RHSW1.expand(-1, -1, sharing, -1, -1)
    keys, tokens = place_RHSW1 * size + count(size), (place_RHSW1 * block + count(block)).flatten(3)[..., :width]
    return _Own(
        (table_RW.gather(1, length_R[:, None] // block)[:, 0], length_R % block),
        (keys.flatten(), count(0, keys.numel(), size)),
        (tokens.flatten(), count(0, tokens.numel(), width)),
    )


def _shared(layout: Layout, rows_SM: Tensor, seat_R: Tensor, heads: int, block: int, device: torch.device) -> _Shared:
    head_H1, members = torch.arange(heads)[:, None], rows_SM.shape[1]
    table_SP = layout.prefix_blocks_RP[rows_SM[:, 0], : max(-(-int(layout.prefix_length_R.max()) // block), 1)]
    blocks, queries = (x[:, None] * heads + head_H1 for x in (table_SP, rows_SM))
    results = (seat_R[:, None] // members * heads + head_H1.T) * members + seat_R[:, None] % members
    return _Shared(*(upload(x.flatten(), device) for x in (blocks, queries, results)))


def _seats(first_block_R: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each of S prefixes' rows, padded to M with any row; and each row's place in that table, flattened."""
    order, counts = first_block_R.argsort(kind="stable"), np.unique(first_block_R, return_counts=True)[1]
    taken_SM = np.arange(counts.max()) < counts[:, None]
    rows_SM, seat_R = np.zeros(taken_SM.shape, np.int64), np.empty_like(order)
    rows_SM[taken_SM], seat_R[order] = order, np.flatnonzero(taken_SM)
    return torch.from_numpy(rows_SM), torch.from_numpy(seat_R)


def _partial(layer: Layer, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its softmax's denominator."""
    if q.is_cpu and not layer.softcap and k.shape[3] == v.shape[3] and (flash := private.find(private.CPU_FLASH)):
        output, mass = flash(q, k, v, attn_mask=bias, scale=layer.scale)
        return output, mass[..., None]
    scores = soft_cap((q * layer.scale @ k.mT).float(), layer.softcap) + bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1, keepdim=True)
