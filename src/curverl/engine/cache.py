"""The decoder's keys and values: each prompt's stem once, and a fixed row for each running rollout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curverl.engine.network import Attention, Layer
from curverl.engine.packing import StemCache

_MASKED = -1e30  # Finite, so that a row which sees no stem gets weight 0 and not NaN.


class Layout(NamedTuple):
    """Where the R running rollouts stand. The stems are S, with up to M rollouts each."""

    length_R: Tensor  # tokens that the row holds
    stem_length_R: Tensor
    rows_SM: Tensor  # each stem's rows, padded with any row
    seat_R: Tensor  # the row's place in rows_SM, flattened


class Twins(NamedTuple):
    """Rollouts that are the same so far pass through the layers once. Each still fills its own cache row."""

    first: Tensor  # the first row of each distinct rollout
    of_row: Tensor  # each row's place in `first`

    def around(self, attention: Attention) -> Attention:
        return lambda layer, *qkv: attention(layer, *(x[self.of_row] for x in qkv))[self.first]


class Cache:
    def __init__(self, rows: int, row_tokens: int, stems: int, stem_tokens: int) -> None:
        self._row_shape, self._stem_shape = (rows, row_tokens), (stems, stem_tokens)
        self._rows: dict[nn.Module, tuple[Tensor, ...]] = {}
        self._stems: dict[nn.Module, tuple[Tensor, ...]] = {}

    def _allocate(self, module: nn.Module, *like: Tensor) -> None:
        if module not in self._rows:
            for store, (count, tokens) in (self._rows, self._row_shape), (self._stems, self._stem_shape):
                store[module] = tuple(x.new_zeros(count, x.shape[1], tokens, x.shape[3]) for x in like)

    def store_stems(self, places: list[int], stems: StemCache) -> None:
        for module, pairs in stems.items():
            self._allocate(module, *pairs[0])
            for place, pair in zip(places, pairs, strict=True):
                for store, new in zip(self._stems[module], pair, strict=True):
                    store[place, :, : new.shape[2]] = new[0]

    def move(self, source: int, target: int, tokens: int) -> None:
        for pair in self._rows.values():
            for store in pair:
                store[target, :, :tokens] = store[source, :, :tokens]

    def attention(self, layout: Layout, row_width: int, stem_width: int) -> Attention:
        """Attention for one new token a row, over the first `row_width` and `stem_width` cached tokens."""
        length_R, stem_length_R, rows_SM, seat_R = layout
        rows, (stems, members) = len(length_R), rows_SM.shape
        row_R = torch.arange(rows, device=length_R.device)
        masks: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}

        def make_masks(window: int | None, query: Tensor) -> tuple[Tensor, Tensor]:
            def bias(width: int, position_R: Tensor, count_R: Tensor) -> Tensor:
                column = torch.arange(width, device=query.device)
                visible = column < count_R[:, None]
                if window:
                    visible &= position_R[:, None] - column < window
                return torch.where(visible, 0.0, _MASKED).to(query.dtype)

            own = bias(row_width, length_R, length_R + 1)[:, None, None]
            shared = bias(stem_width, stem_length_R + length_R, stem_length_R)[rows_SM]
            return own, shared.repeat_interleave(query.shape[2], 1)[:, None]

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._allocate(layer.module, key, value)
            keys, values = self._rows[layer.module]
            keys[row_R, :, length_R], values[row_R, :, length_R] = key[:, :, 0], value[:, :, 0]
            # Query heads that share a key head go in as its query positions, so nothing is repeated.
            query = query.reshape(rows, key.shape[1], -1, query.shape[3])
            heads, sharing = query.shape[1:3]
            if (layer.window, sharing) not in masks:
                masks[layer.window, sharing] = make_masks(layer.window, query)
            own_bias, stem_bias = masks[layer.window, sharing]
            own, own_mass = _partial(layer, query, keys[:rows, :, :row_width], values[:rows, :, :row_width], own_bias)
            # The rollouts of a prompt read its stem together.
            keys, values = (store[:stems, :, :stem_width] for store in self._stems[layer.module])
            by_stem = query[rows_SM].transpose(1, 2).flatten(2, 3)
            shared, shared_mass = (
                x.reshape(stems, heads, members, sharing, -1).transpose(1, 2).flatten(0, 1)[seat_R]
                for x in _partial(layer, by_stem, keys, values, stem_bias)
            )
            merged = torch.lerp(own, shared, torch.sigmoid(shared_mass - own_mass).to(own.dtype))
            return merged.reshape(rows, 1, heads * sharing, -1)

        return attend


_CPU_FLASH: Callable[..., tuple[Tensor, Tensor]] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def _partial(layer: Layer, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its softmax's denominator."""
    if q.is_cpu and not layer.softcap and k.shape[3] == v.shape[3]:
        output, mass = _CPU_FLASH(q, k, v, attn_mask=bias, scale=layer.scale)
        return output, mass[..., None]
    scores = (q @ k.mT).float() * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores += bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1, keepdim=True)
