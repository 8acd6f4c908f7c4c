"""Choosing the device, the precision and the token budgets."""

import ctypes
import gc
import logging
import os
import platform
import time
from pathlib import Path

import torch

from curverl.errors import UserError
from curverl.models.limits import layer_configs
from curverl.models.network import Network
from curverl.ops.linear import has_onednn

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WORTH_SWITCHING = 1.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


def choose_device(name: str) -> torch.device:
    """The device that `--device` means for this process."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        # oneDNN keeps a kernel for each shape, and packs rarely repeat one. The limits are read at its first product.
        for name in _KERNEL_CACHES:
            os.environ.setdefault(name, "128")
        return torch.device("cpu")
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"--device {name} would put every process on one GPU; choose GPUs with CUDA_VISIBLE_DEVICES")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"--device {name} needs GPU {index}, but PyTorch sees {torch.cuda.device_count()}; "
            "use --device cpu or fewer processes"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(name: str, device: torch.device) -> str:
    """The key of `DTYPES` that `--precision` means on this device."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if not has_onednn(device, torch.bfloat16):
        return "fp32"
    return "bf16" if _product_seconds(torch.float32) > _WORTH_SWITCHING * _product_seconds(torch.bfloat16) else "fp32"


def _product_seconds(dtype: torch.dtype) -> float:
    square, times = torch.ones(768, 768, dtype=dtype), []
    for _ in range(8):
        start = time.perf_counter()
        torch.mm(square, square)
        times.append(time.perf_counter() - start)
    return min(times)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again costs a sixth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    import psutil  # Here, so that the GPU check needs torch and transformers alone.

    free = int(psutil.virtual_memory().available)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def token_bytes(network: Network) -> tuple[int, int]:
    """What one token takes in the sampler's cache, and in the activations kept for the backward pass."""
    size, cache, activations = network.dtype.itemsize, 0, 0
    for config in layer_configs(network.config):
        width, heads = _largest(config, "hidden_size"), _largest(config, "num_attention_heads") or 1
        head = _largest(config, "head_dim") or width // heads
        cached = 2 * head * (_largest(config, "num_key_value_heads") or heads)
        inner = _largest(config, "intermediate_size") or 4 * width
        cache += cached * size
        activations += (4 * inner + 4 * heads * head + 2 * cached) * size + 6 * width * 4
    return cache, activations


def _largest(config: object, key: str) -> int:
    """Some configs list a size for each layer."""
    value = getattr(config, key, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)


def choose_budgets(network: Network, sampling: int | None = None, training: int | None = None) -> tuple[int, int]:
    """Tokens for sampling and for the gradient, unless given. Powers of two, so they seldom change."""
    _keep_freed_memory()
    # A trained weight is yet to get a gradient and two moments.
    reserved_bytes = 12 * sum(parameter.numel() for parameter in network.policy.parameters() if parameter.requires_grad)
    weights = sum(parameter.numel() for parameter in network.model.parameters()) * network.dtype.itemsize
    spare = free_bytes(network.device) - reserved_bytes - weights  # Each phase casts or packs the weights.
    share = 0.7 if network.device.type == "cuda" else 0.4
    cache, activations = (1 << max(int(share * spare / cost), 256).bit_length() - 1 for cost in token_bytes(network))
    return sampling or min(cache, 1 << 22), training or min(activations, 1 << 16)


def halved(error: Exception, budget: int, least: int, flag: str) -> int:
    """The budget to try again with after running out of memory. Any other error is raised again."""
    if not _is_out_of_memory(error):
        raise error
    if budget // 2 < max(least, 1):
        raise UserError(
            "out of memory with one sequence at a time; lower --max-new-tokens, or use --lora-rank or a smaller model"
        ) from None
    log.warning("Out of memory; trying again with %s %d", flag, budget // 2)
    return budget // 2


def release(device: torch.device) -> None:
    """Give back what a failed attempt held."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or "can't allocate memory" in str(error)
        or "bad_alloc" in str(error)
    )
