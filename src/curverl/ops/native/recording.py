"""What CUDA graphs do for a GPU, on a CPU: a decoding pass is recorded once, and then repeated without its Python.

With few rows, the Python between the kernels takes about as long as the kernels do. A recording is the list of a
pass's kernel calls and torch operations. It holds on to every tensor of that pass, so all addresses stay valid.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curverl.ops import private
from curverl.ops.native.build import listening

_CALLS_BEFORE_RECORDING = 3  # Recording costs about as much as this many repeats save.
_MOST_BYTES = 64 << 20  # of the tensors that a recording holds
_HOST_READS = frozenset({
    "item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal",
})  # fmt: skip


class Recorder:
    """Runs one function, and records it once its inputs have had the same shapes for a few calls in a row.

    Every call does the function's work exactly once. A result lasts until the next call.
    """

    def __init__(self) -> None:
        self._interceptor = private.operation_interceptor()
        self._reads_values: bool | None = None  # None until one call has been watched
        self._most_rows = 1 << 30
        self._shapes: list[torch.Size] = []
        self._calls = 0  # with those shapes
        self._recording: _Recording | None = None

    def padded_rows(self, rows: int) -> int:
        """The rows rounded up by an eighth at most, so that a recording outlasts the end of a few rollouts."""
        step = 1 << max(rows.bit_length() - 4, 0)
        padded = -(-rows // step) * step
        return rows if self._reads_values or padded > self._most_rows else padded

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function` must depend on nothing that changes between calls, other than the values in tensors."""
        if self._interceptor is None:
            return function(*inputs)
        if (shapes := [tensor.shape for tensor in inputs]) != self._shapes:
            self.close()
            self._shapes = shapes
        if self._recording:
            return self._recording.repeat(inputs)
        self._calls += 1
        rows = len(inputs[0])
        if self._calls <= _CALLS_BEFORE_RECORDING or self._reads_values or rows > self._most_rows:
            return function(*inputs)
        if self._reads_values is None:
            with _HostReadWatch() as watch:
                output = function(*inputs)
            self._reads_values = watch.has_seen_read
            return output
        recording = _Recording(function, inputs, self._interceptor)
        self._reads_values = recording.has_dynamic_shape
        if recording.is_too_large:
            self._most_rows = rows // 2
        elif not recording.has_dynamic_shape:
            self._recording = recording
        return recording.output

    def close(self) -> None:
        """Forget the recording. This is needed whenever a tensor that the function uses is replaced."""
        self._recording = None
        self._calls = 0


class _HostReadWatch(TorchFunctionMode):
    """Notices a value that goes from a tensor into Python. A model that branches on one cannot be recorded."""

    has_seen_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_read |= getattr(function, "__name__", "") in _HOST_READS
        return function(*args, **kwargs or {})


class _Recording:
    """One call of a function, as steps that can be repeated on new values of its inputs."""

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], interceptor: private.Interceptor
    ) -> None:
        self.has_dynamic_shape = False  # whether the shape of some tensor depends on values
        self._inputs = [tensor.clone() for tensor in inputs]
        self._steps: list[Callable[[], object]] = []
        self._held: list[object] = []
        self._bytes = 0
        with interceptor(self._record), listening(self._keep):
            self.output = function(*self._inputs)

    @property
    def is_too_large(self) -> bool:
        return self._bytes > _MOST_BYTES

    def repeat(self, inputs: Sequence[Tensor]) -> Tensor:
        for recorded, new in zip(self._inputs, inputs, strict=True):
            recorded.copy_(new)
        for step in self._steps:
            if step() is True:  # Only a kernel that could not allocate returns this.
                raise MemoryError
        return self.output

    def _record(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        again = partial(operation, *args, **kwargs)
        result = again()
        self.has_dynamic_shape |= torch.Tag.dynamic_output_shape in operation.tags
        if operation._schema.is_mutable:
            self._keep(again, result)
            return result
        outputs = _tensors_in([result])
        read_storages = {tensor.untyped_storage().data_ptr() for tensor in _tensors_in(args)}
        if all(output.untyped_storage().data_ptr() in read_storages for output in outputs):
            self._keep(None, result)  # A view follows its base without any work.
            return result
        self._bytes += sum(output.nbytes for output in outputs)
        only_allocates = "empty" in operation.name()
        self._keep(None if only_allocates else partial(_compute_into, outputs, again), result)
        return result

    def _keep(self, step: Callable[[], object] | None, tensors: object) -> None:
        if self.is_too_large:
            self._steps.clear()
            self._held.clear()
            return
        self._held.append(tensors)
        if step:
            self._steps.append(step)


def _compute_into(outputs: Sequence[Tensor], operation: Callable[[], object]) -> None:
    for output, computed in zip(outputs, _tensors_in([operation()]), strict=True):
        output.copy_(computed)


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among these values, and in those of them that are lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors
