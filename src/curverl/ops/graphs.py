"""CUDA graphs: record a function once for each shape of its input, and replay it."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """The result of a call is valid until the next call. The function must be safe to run twice."""

    def __init__(self, is_out_of_memory: Callable[[BaseException], bool]) -> None:
        """A recording that runs out of memory raises. After any other failure, calls run unrecorded, with a notice."""
        self._is_out_of_memory, self._has_failed = is_out_of_memory, False
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._recorded: dict[torch.Size, _Recording] = {}

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        is_new = inputs.shape not in self._recorded and not self._has_failed
        if is_new and (obstacle := self._record(function, inputs.clone())):
            self._has_failed = True
            _say_unrecorded(obstacle)
        if (recording := self._recorded.get(inputs.shape)) is None:
            return function(inputs)
        recording.inputs.copy_(inputs)
        recording.graph.replay()
        return recording.output

    def close(self) -> None:
        """Give back the graphs' memory, which no other allocation can use."""
        self._recorded.clear()
        while self._graphs:
            self._graphs.pop().reset()

    def _record(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> str | None:
        function(inputs)  # This compiles and tunes kernels, which waits, and allocates workspaces.
        if _waits_for_the_device(lambda: function(inputs)):
            return "this model reads a value from the GPU as it runs"
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        try:
            # A capture that fails as it ends would leave its own stream as the current one.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
            ):
                output = function(inputs)
        except RuntimeError as error:
            if self._is_out_of_memory(error):
                raise
            first = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            return f"recording one failed ({str(first).strip().splitlines()[0]})"
        self._recorded[inputs.shape] = _Recording(graph, inputs, output)
        return None


@cache
def _say_unrecorded(obstacle: str) -> None:
    log.warning("Sampling is slower, with no CUDA graphs, because %s", obstacle)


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
