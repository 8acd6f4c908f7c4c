"""The functions of `ops.fused` on a CPU, with their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from curverl.ops.fused import Fused
from curverl.ops.native.build import call

_CHUNK = 32  # rows that share a partial sum of a norm weight's gradient


def _partial_sums(rows: int, weight: Tensor | None, is_needed: bool) -> Tensor | None:
    return weight.new_zeros(-(-rows // _CHUNK), len(weight)) if is_needed and weight is not None else None


def _expect(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor | None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"expected the shape {shape}, not {tuple(tensor.shape)}")
    return None if tensor is None else tensor.to(dtype).contiguous()


def _by_rows(x: Tensor) -> Tensor:
    """Rows may lie apart, as the parts of a joint product do."""
    return x if x[0].is_contiguous() else x.contiguous()


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        residual, (rows, width) = residual.float().contiguous(), residual.shape
        given = residual, _expect(branch, dtype, rows, width), _expect(weight, torch.float32, width)
        total = residual if branch is None else torch.empty_like(residual)
        normed = torch.empty_like(residual, dtype=dtype)
        call("add_norm", dtype, rows, width, float(epsilon), *given, total, normed)
        ctx.save_for_backward(total, given[2])
        ctx.epsilon = float(epsilon)
        return total, normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (total, weight), (_, has_branch, has_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        dtype, by_residual = grads[1].dtype, torch.empty_like(total)
        narrowed = torch.empty_like(total, dtype=dtype) if has_branch and dtype != torch.float32 else None
        by_weight = _partial_sums(len(total), weight, has_weight)
        call(
            "add_norm_backward", dtype, *total.shape, _CHUNK, ctx.epsilon, total, weight,
            *(grad.contiguous() for grad in grads), by_residual, narrowed, by_weight,
        )  # fmt: skip
        by_branch = by_residual if has_branch and narrowed is None else narrowed
        return by_residual, by_branch, None if by_weight is None else by_weight.sum(0), None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, epsilon: float, *angles: Tensor) -> Tensor:
        x, (rows, _, size), out = _by_rows(x), x.shape, x.new_empty(x.shape)
        given = _expect(weight, torch.float32, size), *(_expect(own, torch.float32, rows, size) for own in angles)
        call("rotate", x.dtype, *x.shape, x.stride(0), float(epsilon), x, *given, out)
        ctx.save_for_backward(None if weight is None else x, *given)
        ctx.stride, ctx.epsilon = x.stride(0), float(epsilon)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, grad = ctx.saved_tensors, grads[0].contiguous()
        by_x, by_weight = torch.empty_like(grad), _partial_sums(len(grad), saved[1], ctx.needs_input_grad[1])
        call("rotate_backward", grad.dtype, *grad.shape, ctx.stride, _CHUNK, ctx.epsilon, *saved, grad, by_x, by_weight)
        return by_x, None if by_weight is None else by_weight.sum(0), None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = (_by_rows(x) for x in (gate, up.to(gate.dtype).expand_as(gate)))
        out = gate.new_empty(gate.shape)
        call("swiglu", gate.dtype, *gate.shape, gate.stride(0), up.stride(0), gate, up, out)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), grad = ctx.saved_tensors, grads[0].contiguous()
        results = torch.empty_like(grad), torch.empty_like(grad)
        call("swiglu_backward", grad.dtype, *grad.shape, gate.stride(0), up.stride(0), gate, up, grad, *results)
        return results


def _callable(function: Any) -> Callable[..., Any]:
    """In decoding, autograd's `apply` would take longer than the kernel."""

    def run(*given: object) -> object:
        if torch.is_grad_enabled():
            return function.apply(*given)
        return function.forward(torch.autograd.function.FunctionCtx(), *given)

    return run


KERNELS = Fused(*map(_callable, (_AddNorm, _Rotate, _SwiGLU)))
