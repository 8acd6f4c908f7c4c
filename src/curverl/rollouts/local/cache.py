"""The decoder's keys and values, in blocks of a few tokens that rollouts and prefixes take and give back."""

import heapq
from collections.abc import Iterable
from typing import Literal

from torch import Tensor, nn

from curverl.ops.attention import Stores

AttentionKind = Literal["torch", "native", "triton"]


class PagedCache:
    """Blocks count from 1. The lowest free one is taken first, so a CPU never touches the pages that it can spare."""

    def __init__(self, blocks: int, block: int, attention: AttentionKind) -> None:
        """`block` is the tokens of a block. Keys are laid out as this kind of attention reads them."""
        self.blocks, self.block, self.attention = blocks, block, attention
        self._layers: dict[nn.Module, Stores] = {}
        self._returned: list[int] = []  # a heap
        self._highest = self._cleared = 0

    @property
    def used(self) -> int:
        return self._highest - len(self._returned)

    def take(self, count: int) -> list[int]:
        taken = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._highest = self._highest + 1, self._highest + count - len(taken)
        return [*taken, *range(first, self._highest + 1)]

    def give_back(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            heapq.heappush(self._returned, block)

    def clear_new(self) -> None:
        """Call it between `take` and use. A weight of 0 does not hide a NaN that fresh memory may hold."""
        if self._cleared < self._highest:
            for stores in self._layers.values():
                for store in stores.prefix_keys, stores.values:
                    store[self._cleared + 1 : self._highest + 1].zero_()
            self._cleared = self._highest

    def of(self, module: nn.Module, key: Tensor, value: Tensor) -> Stores:
        """Made on first use, to fit this key and value."""
        if module not in self._layers:
            keys, values = (x.new_empty(1 + self.blocks, x.shape[1], self.block, x.shape[3]) for x in (key, value))
            for store in keys, values:
                store[: self._cleared + 1].zero_()
            own_keys = keys if self.attention == "triton" else keys.view(keys.mT.shape).mT
            self._layers[module] = Stores(own_keys if self.attention == "native" else keys, own_keys, values)
        return self._layers[module]

    def close(self) -> None:
        self._layers.clear()
