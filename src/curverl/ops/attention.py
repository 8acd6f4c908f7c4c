"""What our attention functions take and return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True)
class Layer:
    """What a model tells its attention function. `module` tells the layers apart."""

    module: nn.Module
    scale: float
    softcap: float | None
    window: int | None


# (layer, query, key, value), each (batch, heads, tokens, size) -> (batch, tokens, heads, size)
Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


class Layout(NamedTuple):
    """Where the R rollouts that are being decoded stand in the cache. Block 0, which nobody owns, pads the tables."""

    length_R: Tensor  # the row's own tokens in the cache; its blocks have room for one more
    prefix_length_R: Tensor
    prefix_blocks_RP: Tensor
    blocks_RW: Tensor


class Stores(NamedTuple):
    """One layer's cache, each (blocks, key heads, tokens of a block, size)."""

    prefix_keys: Tensor
    keys: Tensor  # the same memory, as it is laid out in a row's own blocks
    values: Tensor


# (a layer's module, its new key, its new value) -> its stores
StoresOf = Callable[[nn.Module, Tensor, Tensor], Stores]
