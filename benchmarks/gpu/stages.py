"""What the GPU command does, the most important first."""

import os
from functools import partial
from importlib.util import find_spec

import torch
import transformers

from benchmarks.gpu import checks, speed
from benchmarks.gpu.runner import Skipped

PACKAGE = ("pydantic", "peft", "psutil", "rich", "tomli_w", "datasets", "math_verify", "matplotlib", "scipy")


def machine(device):
    name = torch.cuda.get_device_name() if device == "cuda" else "a rehearsal on the CPU"
    return f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"


def needing(packages, stage):
    def run():
        if missing := [name for name in packages if not find_spec(name)]:
            raise Skipped(f"it needs {', '.join(missing)}")
        return stage()

    return run


def stages(options):
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.rehearse:
        raise RuntimeError("PyTorch sees no GPU; --rehearse runs this code on the CPU")
    half = "bf16" if device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    longest = 40 if options.rehearse else 600
    equal, bench = partial(checks.fast_equals_plain, device), speed.Bench(options, device, half)
    families = [("gemma2", half)] + [(f, p) for f in ("llama", "gpt2") for p in ("fp32", half) if not options.rehearse]
    baselines = {
        "plain": ("generate and a padded backward pass", bench.plain),
        "trl": ("TRL without vLLM", needing(("trl", "peft", "datasets"), bench.trl)),
    }
    return [
        ("machine", partial(machine, device)),
        (f"qwen3 in {half}", partial(equal, "qwen3", half, longest, changes={"head_dim": 128})),
        ("a full cache", partial(checks.draws_what_a_cpu_draws, device)),
        ("a burst", partial(checks.burst_is_replayed_without_waiting, device, half)),
        ("qwen3 in fp32, with TF32 on", partial(checks.passes_with_tf32, device)),
        ("without Triton", partial(checks.draws_what_a_cpu_draws, device, triton=False)),
        *((f"{family} in {precision}", partial(equal, family, precision)) for family, precision in families),
        *([("qwen3 in fp16", partial(equal, "qwen3", "fp16"))] if half != "fp16" else []),
        ("LoRA", needing(["peft"], partial(equal, "qwen3", half, lora_rank=2))),
        ("train, resume and evaluate", needing(PACKAGE, partial(checks.trains, device, 2 if options.rehearse else 20))),
        ("our step", bench.ours),
        ("decoding", bench.decoding),
        (f"qwen3 in {half}, fused", partial(equal, "qwen3", half, compile="on")),
        ("our step, fused", bench.fused),
        *(stage for name, stage in baselines.items() if name in options.baselines),
    ]
