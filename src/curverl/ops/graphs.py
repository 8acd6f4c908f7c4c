"""CUDA graphs: record a function once for each shape of its input, and replay it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """The result of a call is valid until the next call. The function must be safe to run twice."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._recorded: dict[torch.Size, _Recording | None] = {}

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if inputs.shape not in self._recorded:
            self._recorded[inputs.shape] = self._record(function, inputs.clone())
        if (recording := self._recorded[inputs.shape]) is None:
            return function(inputs)
        recording.inputs.copy_(inputs)
        recording.graph.replay()
        return recording.output

    def _record(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Recording | None:
        # This first run also compiles kernels and allocates workspaces, which a recording must not see.
        if _waits_for_the_device(lambda: function(inputs)):
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = function(inputs)
        return _Recording(graph, inputs, output)


def _waits_for_the_device(work: Callable[[], object]) -> bool:
    """Some models branch on a value, such as the position. They cannot be recorded, and trying breaks the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return False
