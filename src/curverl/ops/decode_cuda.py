"""Attention for one new token a row, on a GPU: one Triton kernel, which reads just the tokens that the row holds.

It takes the lengths from the device, so one recorded graph serves a batch from its first token to its last.
"""

import triton
import triton.language as tl
from torch import Tensor

from curverl.ops.attention import Attention, Layer, Layout, StoresOf

_TILE_BYTES = 16_384  # of keys, in one turn of the loop
_LEAST_SIDE = 16  # of a matrix product


def attention(stores_of: StoresOf, layout: Layout) -> Attention:
    """Stores each row's new key and value, and attends over all that the row holds."""

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores = stores_of(layer.module, key, value)
        (rows, query_heads), heads = query.shape[:2], key.shape[1]
        sizes = query_heads // heads, key.shape[3], value.shape[3]
        padded = [max(triton.next_power_of_2(size), _LEAST_SIDE) for size in sizes]
        tile = min(max(_TILE_BYTES // (padded[1] * key.itemsize), _LEAST_SIDE), 128)
        output = value.new_empty(rows, 1, query_heads, value.shape[3])
        _attend[rows, heads](
            query.contiguous(), key.contiguous(), value.contiguous(), output, *stores, *layout,
            stores.keys.shape[2], stores.prefix_keys.shape[2],
            layer.scale, layer.softcap or 0, layer.window or 0, *sizes, *padded, tile,
        )  # fmt: skip
        return output

    return attend


@triton.jit(do_not_specialize=["row_tokens", "prefix_tokens"])
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor,
    keys: tl.tensor, values: tl.tensor, prefix_keys: tl.tensor, prefix_values: tl.tensor,
    length_R: tl.tensor, prefix_length_R: tl.tensor, prefix_R: tl.tensor, row_tokens: tl.int32, prefix_tokens: tl.int32,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr,
    SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    PADDED_SHARING: tl.constexpr, PADDED_K: tl.constexpr, PADDED_V: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One row and key head, with the query heads that share it."""
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    place = row * heads + head
    length, prefix_length = tl.load(length_R + row), tl.load(prefix_length_R + row)
    sharer = tl.arange(0, PADDED_SHARING)[:, None]
    k, v = tl.arange(0, PADDED_K)[None, :], tl.arange(0, PADDED_V)[None, :]
    q = tl.load(query + (place * SHARING + sharer) * K + k, (sharer < SHARING) & (k < K), 0.0)
    new_key, new_value = tl.load(key + place * K + k, k < K, 0.0), tl.load(value + place * V + v, v < V, 0.0)
    tl.store(keys + (place * row_tokens + length) * K + k, new_key, k < K)
    tl.store(values + (place * row_tokens + length) * V + v, new_value, v < V)

    # A running softmax, begun on the new token, which every row sees.
    top = _capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, CAP)
    mass = tl.full([PADDED_SHARING], 1.0, tl.float32)
    total = tl.zeros([PADDED_SHARING, PADDED_V], tl.float32) + new_value.to(tl.float32)
    for is_own in tl.static_range(2):
        if is_own:
            key_store, value_store, origin, count, reach = keys, values, place * row_tokens, length, length
        else:
            key_store, value_store, count, reach = prefix_keys, prefix_values, prefix_length, prefix_length + length
            origin = (tl.load(prefix_R + row) * heads + head) * prefix_tokens
        first = tl.maximum(reach + 1 - WINDOW, 0).to(tl.int32) if WINDOW else 0
        for start in range(first, count.to(tl.int32), TILE):
            token = start + tl.arange(0, TILE)
            held, at = token < count, (origin + token)[:, None]
            tile_keys = tl.load(key_store + at * K + k, held[:, None] & (k < K), 0.0)
            tile_values = tl.load(value_store + at * V + v, held[:, None] & (v < V), 0.0)
            scores = _capped(tl.dot(q, tl.trans(tile_keys), input_precision="ieee") * SCALE, CAP)
            scores = tl.where(held[None, :], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
            mass = mass * shrink + tl.sum(weights, 1)
            total = tl.dot(weights.to(tile_values.dtype), tile_values, total * shrink[:, None], input_precision="ieee")
            top = new_top
    tl.store(output + (place * SHARING + sharer) * V + v, total / mass[:, None], (sharer < SHARING) & (v < V))


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(2 / CAP * scores) - 1)  # tanh
    return scores
