"""The private parts of torch and transformers that we use. Any upgrade may drop one, so each is looked up on use."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

log = logging.getLogger(__name__)

CPU_FLASH = "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu"
CUDA_FLASH = "torch:ops.aten._flash_attention_forward"
NORM_BACKWARD = "torch:ops.aten.native_layer_norm_backward"
ONEDNN_LINEAR = "torch:ops.mkldnn._linear_pointwise"
ONEDNN_PACK = "torch:ops.mkldnn._reorder_linear_weight"
ONEDNN_HAS_BF16 = "torch:ops.mkldnn._is_mkldnn_bf16_supported"
COMPILER_SETTINGS = "torch._dynamo:config.patch"
INDUCTOR_OPTIONS = "torch._inductor:list_options"
MARK_DYNAMIC = "torch._dynamo:mark_dynamic"
DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
END_POOL_ALLOCATION = "torch._C:_cuda_endAllocateToPool"
DECODER_LAYER = "transformers.modeling_layers:GradientCheckpointingLayer"
STORED_NAMES = "transformers.core_model_loading:revert_weight_conversion"

OperationHandler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]  # takes an operation and its arguments
Interceptor = Callable[[OperationHandler], AbstractContextManager[object]]


def find(name: str) -> Callable[..., Any] | None:
    """The part with one of the names above. If it is gone, this warns and returns None, for a plain path."""
    try:
        found: Callable[..., Any] = resolve_name(name)
    except (ImportError, AttributeError):
        _say_missing(name)
        return None
    return found


@cache
def _say_missing(name: str) -> None:
    log.warning("This version has no %s, so a plain path is taken in its place", name.replace(":", "."))


def operation_interceptor() -> Interceptor | None:
    """A class of context managers, inside which a handler runs every operation of torch. None if torch has none."""
    base = find(DISPATCH_MODE)
    return _interceptor_class(base) if base else None


@cache
def _interceptor_class(base: Any) -> Interceptor:
    class Mode(base):  # type: ignore[misc]
        def __init__(self, handler: OperationHandler) -> None:
            super().__init__()
            self._handler = handler

        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._handler(operation, args, kwargs or {})

    return Mode


@contextmanager
def attention_named(config: Any, name: str) -> Iterator[None]:
    """Make a model call the attention function of this name. The start-up check sees if it does not."""
    stock = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = stock


def is_stateful(model: object) -> bool:
    """Whether a model says that it has recurrent layers."""
    return bool(getattr(model, "_is_stateful", False))
