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
    """Where the R rollouts that are being decoded stand in the cache."""

    length_R: Tensor  # tokens that the row holds
    prefix_length_R: Tensor
    prefix_R: Tensor  # its prefix's place


class Stores(NamedTuple):
    """One layer's cache, each (places, key heads, tokens, size)."""

    keys: Tensor
    values: Tensor
    prefix_keys: Tensor
    prefix_values: Tensor


# (a layer's module, its new key, its new value) -> its stores
StoresOf = Callable[[nn.Module, Tensor, Tensor], Stores]
