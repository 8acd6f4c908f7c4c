"""Reruns one rung of the study, from wherever it stands: python -m study bandit|maze|smol [--out DIR]"""

import argparse
import os
from importlib import import_module
from pathlib import Path

from study.protocol import Study
from study.tables import write_tables

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rung", choices=["bandit", "bandit_limits", "maze", "smol"])
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    parser.add_argument(
        "--search-only", action="store_true", help="stop before the problems and seeds that are reported"
    )
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    study = Study(import_module(f"study.{options.rung}").RUNG, options.out / options.rung, options.jobs)
    print(write_tables(study, options.search_only))
