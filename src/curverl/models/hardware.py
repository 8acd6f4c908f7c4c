"""Choosing the device and the precision, and finding out what memory there is."""

import ctypes
import gc
import logging
import math
import os
import platform
import re
import time
from pathlib import Path

import torch

from curverl.errors import UserError
from curverl.models.footprint import CONTEXT_BYTES, PROCESS_BYTES
from curverl.models.network import Network
from curverl.models.placement import Placement
from curverl.models.plan import make_plan
from curverl.models.sizes import Sizes
from curverl.models.work import Machine, Work
from curverl.ops.linear import has_onednn

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WORTH_SWITCHING = 1.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
# What allocates past torch's own allocator fails with a plain RuntimeError. The CUDA runtime and Triton say "out of
# memory", and cuBLAS gives a status. Triton's "out of resource" is about one kernel's shared memory, and not this.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublas(Lt)?Create"
    r"|can't allocate memory|not enough memory|bad_alloc"
)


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


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again costs a sixth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # What the threads that loaded the model have freed, no other thread would reuse.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)


def this_machine(device: torch.device, processes: int = 1, loaded: int = 0) -> Machine:
    """What this process may hold, which includes the `loaded` bytes that it has on the device already."""
    if device.type != "cuda":
        host, at_most = _host_bytes()
        return Machine(None, host + loaded, at_most, processes)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # The host decides only where something could move there, and the GPU check runs without psutil.
    host, at_most = _host_bytes() if not loaded else (math.inf, math.inf)
    card = min(free + loaded + CONTEXT_BYTES, total)
    return Machine(card, host, at_most, processes, has_bf16=choose_precision("auto", device) == "bf16")


def _host_bytes() -> tuple[float, float]:
    """This process's share of what is free, and of all that there is."""
    import psutil

    memory, limit = psutil.virtual_memory(), _group_limit()
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    others = psutil.Process().memory_info().rss * sharing
    swap = math.inf if platform.system() == "Darwin" else psutil.swap_memory().total  # A Mac adds swap as it goes.
    free = min(memory.available, limit - others) / sharing + PROCESS_BYTES
    return free, (min(memory.total, limit) + swap) / sharing


def _group_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """A container or a cluster's scheduler limits the memory of this process's control group, or of one above it."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            files += [root / controllers / level / file for level in (group, *group.parents)]
    limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def choose_budgets(network: Network, sampling: int | None = None, training: int | None = None) -> tuple[int, int]:
    """Tokens for sampling and for the gradient, unless given, for a model that is loaded and stays on its device."""
    keep_freed_memory()
    machine = this_machine(network.device, loaded=sum(weight.nbytes for weight in network.policy.parameters()))
    work = Work(sample_budget=sampling, train_budget=training)
    plan = make_plan(Sizes.of(network.policy, network.dtype), machine, work, Placement())
    return plan.sample_budget, plan.train_budget


def halved(error: Exception, budget: int, least: int, flag: str) -> int:
    """The budget to try again with after running out of memory. Any other error is raised again."""
    if not is_out_of_memory(error):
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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where another error covers that one, as when a graph's capture cannot end because it ran out."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return True
    return "capture" in str(error).lower() and is_out_of_memory(error.__cause__ or error.__context__)
