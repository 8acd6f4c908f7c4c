"""The checks that need a GPU, and then the benchmark, in under 8 minutes and with no network.

PYTHONPATH=src python -m benchmarks.gpu              a Qwen3-shaped model with random weights
PYTHONPATH=src python -m benchmarks.gpu --rehearse   the same code on a tiny model, on any device

It needs torch and transformers. A stage that needs another package is skipped without it.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.runner import run

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--rehearse", action="store_true")
parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"), help="results are added to this file")
parser.add_argument("--minutes", type=float, default=7.8, help="it stops after this long")
parser.add_argument("--prompts", type=int, default=16)
parser.add_argument("--new-tokens", type=int, default=512)
parser.add_argument("--lora-rank", type=int, default=0)
parser.add_argument("--baselines", default="plain,trl", help="which of them to run")
options = parser.parse_args()
sys.exit(0 if run("benchmarks.gpu.stages:stages", options, options.out, 60 * options.minutes) else 1)
