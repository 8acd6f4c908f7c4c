"""What lies between the products of a Llama or Qwen layer, as three functions that each make one pass over memory.

These formulas are what torch compiles for a GPU, and what the CPU's kernels are tested against.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.ops import private

_MOST_VARIANTS = 48  # of a function: by precision, by whether a gradient is kept, and by its place in the layer


def add_norm(
    residual_TD: Tensor, branch_TD: Tensor | None, weight_D: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The residual stream, which is in fp32, with a branch added; and its RMSNorm in `dtype`."""
    total_TD = residual_TD if branch_TD is None else residual_TD + branch_TD
    return total_TD, _normed(total_TD, weight_D, epsilon).to(dtype)


def rotate(x_THS: Tensor, weight_S: Tensor | None, epsilon: float, cos_TS: Tensor, sin_TS: Tensor) -> Tensor:
    """Each head's RMSNorm, if there is a weight, and then the rotary embedding."""
    wide_THS = x_THS.float() if weight_S is None else _normed(x_THS.float(), weight_S, epsilon)
    first, second = wide_THS.chunk(2, -1)
    return (wide_THS * cos_TS[:, None] + torch.cat([-second, first], -1) * sin_TS[:, None]).to(x_THS.dtype)


def swiglu(gate_TI: Tensor, up_TI: Tensor) -> Tensor:
    return (F.silu(gate_TI.float()) * up_TI).to(up_TI.dtype)


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


class Fused(NamedTuple):
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float, torch.dtype], tuple[Tensor, Tensor]]
    rotate: Callable[[Tensor, Tensor | None, float, Tensor, Tensor], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]


FORMULAS = Fused(add_norm, rotate, swiglu)


@cache
def compiled(backend: str | Callable[..., object] = "inductor") -> Fused:
    """On a GPU each becomes Triton kernels, which torch keeps on disk. One serves any number of tokens."""
    allow = private.find(private.COMPILER_SETTINGS)
    functions = (torch.compile(function, backend=backend) for function in FORMULAS)
    return Fused._make(allow(recompile_limit=_MOST_VARIANTS)(own) if allow else own for own in functions)
