"""Time and memory of reading 53,000 and 530,000 problems."""

import csv
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.common import in_fresh_process, peak_gb, timed
from curverl import jsonl
from curverl.tasks import dataset
from curverl.tasks.settings import ColumnSettings


def write(path, count):
    import pyarrow
    import pyarrow.parquet

    rows = [
        {"problem": f"Let n = {n}. " + "Find the least k, given that {k} divides n. " * 6, "answer": f"{n}/7"}
        for n in range(count)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        jsonl.append(path, rows)


if __name__ == "__main__" and sys.argv[1:]:
    import pyarrow.parquet  # noqa: F401

    before = peak_gb()
    seconds, _ = timed(lambda: dataset.load(sys.argv[1], ColumnSettings()))
    print(json.dumps([seconds, 1000 * (peak_gb() - before)]))
elif __name__ == "__main__":
    for suffix in ".jsonl", ".json", ".csv", ".parquet":
        with tempfile.TemporaryDirectory() as folder:
            measured = []
            for count in 53_000, 530_000:
                write(path := Path(folder) / f"{count}{suffix}", count)
                measured.append(in_fresh_process("benchmarks.reading", path))
        (seconds, megabytes), (more_seconds, more_megabytes) = measured
        print(
            f"{suffix:9}{seconds:.2f} s to {more_seconds:.1f} s ({more_seconds / seconds:.1f}x), "
            f"{megabytes:.0f} MB to {more_megabytes:.0f} MB ({more_megabytes / megabytes:.1f}x)"
        )
