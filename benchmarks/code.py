"""How fast `--grader code` is, and whether a data set's own solutions pass it.

python -m benchmarks.code [HumanEval.jsonl.gz | mbpp.jsonl]...
"""

import gzip
import json
import sys
from pathlib import Path

import psutil

from benchmarks.common import timed
from curverl.grading.code.grader import CodeGrader
from curverl.grading.grader import Submission
from curverl.grading.pool import Workers

PROGRAMS = 300
KINDS = {
    "5 assertions": ("def add(a, b):\n    return a + b", [f"assert add({n}, 1) == {n + 1}" for n in range(5)]),
    "1 input and output": ("print(sum(map(int, input().split())))", [{"input": "1 2\n", "output": "3\n"}]),
}


def rewards(grader, programs):
    futures = [grader.submit(Submission(f"```python\n{source}\n```", None, row=row)) for source, row in programs]
    return [future.result().reward for future in futures]


def cpu_seconds():
    """Of this process and all below it, living or ended."""
    return sum(sum(each.cpu_times()[:4]) for each in [psutil.Process(), *psutil.Process().children(recursive=True)])


def references(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        rows = [json.loads(line) for line in file]
    return [(row.get("code") or row["prompt"] + row["canonical_solution"], row) for row in rows]


def main(paths):
    grader = CodeGrader(Workers(size=1), sandboxed=True)
    grader.start()
    sets = {kind: [(source, {"tests": tests})] * PROGRAMS for kind, (source, tests) in KINDS.items()}
    for name, programs in (sets | {path.name: references(path) for path in paths}).items():
        before = cpu_seconds()
        seconds, earned = timed(lambda programs=programs: rewards(grader, programs))
        failed = [row.get("task_id") for (_, row), reward in zip(programs, earned, strict=True) if reward != 1]
        print(
            f"{name}: {earned.count(1)} of {len(earned)} pass; {len(earned) / seconds:.0f} a second with one worker, "
            f"{len(earned) / (cpu_seconds() - before):.0f} a second of CPU time",
            *failed[:20],
        )
    grader.close()


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
