"""The decoder's keys and values: each prompt's prefix once, and a fixed row for each running rollout."""

from typing import NamedTuple

from torch import Tensor, nn

from curverl.ops.attention import Attention, Stores
from curverl.ops.packed_attention import PrefixCache


class Duplicates(NamedTuple):
    """Rollouts that are the same so far pass through the layers once. Each still fills its own cache row."""

    first: Tensor  # the first row of each distinct rollout
    of_row: Tensor  # each row's place in `first`

    def around(self, attention: Attention) -> Attention:
        return lambda layer, *qkv: attention(layer, *(x[self.of_row] for x in qkv))[self.first]


class KVCache:
    def __init__(self, rows: int, row_tokens: int, prefixes: int, prefix_tokens: int) -> None:
        self._shapes = (rows, row_tokens), (prefixes, prefix_tokens)
        self._layers: dict[nn.Module, Stores] = {}

    def of(self, module: nn.Module, key: Tensor, value: Tensor) -> Stores:
        """Made on first use, to fit this key and value."""
        if module not in self._layers:
            self._layers[module] = Stores(
                *(
                    x.new_zeros(count, x.shape[1], tokens, x.shape[3])
                    for count, tokens in self._shapes
                    for x in (key, value)
                )
            )
        return self._layers[module]

    def store_prefixes(self, places: list[int], prefixes: PrefixCache) -> None:
        for module, pairs in prefixes.items():
            stores = self.of(module, *pairs[0])
            for place, pair in zip(places, pairs, strict=True):
                for store, new in zip((stores.prefix_keys, stores.prefix_values), pair, strict=True):
                    store[place, :, : new.shape[2]] = new[0]

    def move(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        for stores in self._layers.values():
            for store in stores.keys, stores.values:
                store[targets, :, :tokens] = store[sources, :, :tokens]
