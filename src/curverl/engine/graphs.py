"""CUDA graphs: record a function once for each shape of its input, and replay it."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    """The result of a call is valid until the next call. The function must be safe to run twice."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def run(self, function: Callable[..., Tensor], variant: Hashable, *inputs: Tensor) -> Tensor:
        key = (variant, *(x.shape for x in inputs))
        if key not in self._recorded:
            self._recorded[key] = self._record(function, [x.clone() for x in inputs])
        graph, buffers, output = self._recorded[key]
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return output

    def _record(
        self, function: Callable[..., Tensor], buffers: list[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        function(*buffers)  # Libraries allocate their workspaces on first use, which a recording must not see.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = function(*buffers)
        return graph, buffers, output
