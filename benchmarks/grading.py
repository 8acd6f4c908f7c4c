"""Our grader beside plain Math-Verify.

python -m benchmarks.grading golds FILE...      a gold boxed must be right, and with its value changed wrong
python -m benchmarks.grading cross FILE...      every gold against 300 others: no error, and the equal pairs to read
python -m benchmarks.grading speed SAMPLES...   answers a second, on files of real completions
"""

import logging
import random
import re
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.common import plain_math_verify, timed
from curverl import grade, jsonl
from curverl.grading.golds import alternatives
from curverl.grading.grader import Submission
from curverl.grading.math.equivalence import NeedsAlgebra, NoAlgebra, is_right
from curverl.grading.math.grader import MathGrader
from curverl.grading.pool import Pool, Workers
from curverl.tasks import dataset
from curverl.tasks.settings import ColumnSettings


def changed(gold):
    """With its first digit one higher, or None if it has none."""
    return re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), gold, count=1) if re.search(r"\d", gold) else None


def read_golds(source):
    settings = ColumnSettings(problem_column="Question" if "SVAMP" in source else None)
    return [problem.gold for problem in dataset.load(source, settings).problems]


def golds(sources):
    print("| file | golds | misses: ours | Math-Verify | changed | misses: ours | Math-Verify |\n" + "|---" * 7 + "|")
    rows = []
    for source in sources:
        found = read_golds(source)
        same = [(alternatives(gold)[0], gold) for gold in found]
        other = [(changed(answer), gold) for answer, gold in same if changed(answer) not in (None, *alternatives(gold))]
        cells = []
        for cases, expected in (same, True), (other, False):
            cells.append(len(cases))
            for judge in grade, plain_math_verify:
                misses = [case for case in cases if judge(f"So $\\boxed{{{case[0]}}}$.", case[1]) != expected]
                cells.append(len(misses))
                if misses:
                    print(f"{judge.__name__} should say {expected}: {misses[:8]}", file=sys.stderr)
        print(f"| {Path(source).name} |", " | ".join(map(str, cells)), "|", flush=True)
        rows.append(cells)
    print("| all |", " | ".join(str(sum(column)) for column in zip(*rows, strict=True)), "|")


def cross_grade(texts, answers, others, seed=0):
    """(status, verdict, answer, gold) for each answer against `others` of the texts. Nothing here hides an error."""
    draw, pool = random.Random(seed), Pool("curverl.grading.math.algebra:start", (), Workers(1, 30, waits=True))
    try:
        for answer in answers:
            hard = []
            for gold in draw.sample(texts, others):
                try:
                    yield "ok", is_right(answer, [gold], NoAlgebra()), answer, gold
                except NeedsAlgebra:
                    hard.append(gold)
            for batch in (tuple(hard[at : at + 25]) for at in range(0, len(hard), 25)):
                # As alternatives, in one call: nearly always, none of them is equal.
                all_differ = pool.submit((answer, batch), tuple).result() == ("ok", False)
                for gold in batch:
                    yield (
                        *(("ok", False) if all_differ else pool.submit((answer, (gold,)), tuple).result()),
                        answer,
                        gold,
                    )
    finally:
        pool.close()


def distinct_golds(sources):
    return sorted({text for source in sources for gold in read_golds(source) for text in alternatives(gold)})


def cross(sources):
    texts, counts = distinct_golds(sources), Counter()
    for status, verdict, answer, gold in cross_grade(texts, texts, min(300, len(texts))):
        outcome = status if status != "ok" else "equal" if verdict else "unequal"
        counts[outcome] += 1
        if outcome != "unequal" and answer != gold:
            print(outcome, answer, gold, sep="\t", flush=True)
    print(f"{len(texts)} distinct golds, {counts.total()} pairs: {dict(counts)}")
    sys.exit(counts["failed"] > 0)


def completions(path):
    """From a samples file, one with a list of `response`s in each row, or one with `all_answers` already extracted."""
    rows = [row for _, row in jsonl.read(path)]
    if "response" in rows[0]:
        return [(completion, row["gt"]) for row in rows for completion in row["response"]]
    if "all_answers" not in rows[0]:
        return [(row["completion"], row["gold"]) for row in rows]
    return [(f"So $\\boxed{{{answer}}}$.", row["gold_answer"]) for row in rows for answer, _ in row["all_answers"]]


def speed(paths):
    cases = [case for path in paths for case in completions(Path(path))]
    with closing(MathGrader(Workers())) as grader:
        for warming in [grader.submit(Submission(f"\\boxed{{\\sqrt{{{n}}}}}", "x")) for n in range(32)]:
            warming.result()
        plain_math_verify("\\boxed{\\sqrt{2}}", "x")
        ours, _ = timed(lambda: [verdict.result() for verdict in [grader.submit(Submission(*case)) for case in cases]])
    theirs, _ = timed(lambda: [plain_math_verify(*case) for case in cases])
    boxed = sum("\\boxed" in completion for completion, _ in cases)
    print(
        f"{len(cases)} completions, {boxed} with a box: Math-Verify {len(cases) / theirs:.0f} a second, "
        f"ours {len(cases) / ours:.0f}: {theirs / ours:.1f}x"
    )


if __name__ == "__main__":
    logging.disable()
    {"golds": golds, "cross": cross, "speed": speed}[sys.argv[1]](sys.argv[2:])
