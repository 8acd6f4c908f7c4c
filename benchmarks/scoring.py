"""`curverl score` on up to 1,000,000 samples, against Math-Verify called on each.

python -m benchmarks.scoring MATH500.jsonl

A completion is a real worked solution. Its last box holds the gold, or one of 40 other answers: mostly numbers, and
other problems' golds, which need algebra.
"""

import json
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks.common import in_fresh_process, peak_gb, plain_math_verify, timed
from curverl import jsonl

SAMPLES_A_PROBLEM = 2000


def samples(source, count):
    rows, chooser = [row for _, row in jsonl.read(Path(source))], random.Random(0)
    for number, row in enumerate(chooser.sample(rows, count // SAMPLES_A_PROBLEM)):
        wrong = [str(chooser.randrange(1000)) for _ in range(30)] + [
            other["answer"] for other in chooser.sample(rows, 10)
        ]
        rate, reasoning = chooser.random(), row["solution"].replace("\\boxed", "")
        for sample in range(SAMPLES_A_PROBLEM):
            answer = row["answer"] if chooser.random() < rate else chooser.choice(wrong)
            yield {
                "problem_id": number,
                "gold": row["answer"],
                "completion": f"Try {sample}. {reasoning} So $\\boxed{{{answer}}}$.",
            }


def main(source):
    chosen = list(islice(samples(source, 1_000_000), 0, None, 997))
    plain_math_verify(chosen[0]["completion"], chosen[0]["gold"])
    each = timed(lambda: [plain_math_verify(row["completion"], row["gold"]) for row in chosen])[0] / len(chosen)
    # In a file, an answer comes again and Math-Verify's own cache of parses then hits. Give it that too.
    each_again = (
        timed(lambda: [[plain_math_verify(row["completion"], row["gold"]) for _ in range(10)] for row in chosen[:100]])[
            0
        ]
        / 1000
    )
    print(f"Math-Verify: {1000 * each:.2f} ms a sample, or {1000 * each_again:.2f} ms with its cache warm")
    for count in 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder) / "samples.jsonl").open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in samples(source, count))
            seconds, result = timed(lambda: in_fresh_process("benchmarks.scoring", "--score", path))
        print(
            f"{count:9,} samples: {seconds:.1f} s, {result['gb']:.2f} GB; {each * count / seconds:.0f}x, "
            f"or {each_again * count / seconds:.0f}x"
        )


if __name__ == "__main__":
    if sys.argv[1] == "--score":
        from curverl.cli.main import main as command

        assert command(["score", sys.argv[2]]) == 0
        print(json.dumps({"gb": peak_gb()}))
    else:
        main(sys.argv[1])
