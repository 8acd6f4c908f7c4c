"""Users' graders, good and bad."""

import os
import time
from pathlib import Path


def low_digit(completion, gold):
    # A test can hold a run at a known point, by making the file that this variable names.
    while (gate := os.environ.get("CURVERL_TEST_GATE")) and Path(gate).exists():
        time.sleep(0.02)
    return completion[:1] in ("0", "1", "2", "3")


def never(completion, gold):
    return 0


def always(completion, gold):
    return 1


def only_on_sums(completion, gold, problem):
    return "+" in problem and low_digit(completion, gold)


def with_extras(completion, gold, problem, row, truncated):
    return (problem, row, truncated) == ("p", {"level": 3}, True)


def misbehaving(completion, gold):
    if completion == "hang":
        time.sleep(60)
    if completion == "die":
        os._exit(1)
    return {"nan": float("nan"), "text": "1", "fine": 0.25}[completion]


def fails_on_nine(completion, gold):
    return 1 / (not completion.startswith("9"))


def unknown_argument(completion, gold, level):
    return 1
