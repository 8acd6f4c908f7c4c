from pathlib import Path

import pytest

from curverl import grade
from curverl.grading.registry import shared_grader


def read_kinds():
    """behaviour: gold: (right answers, wrong answers)"""
    kinds = {}
    for line in Path(__file__).with_name("wordings.txt").read_text(encoding="utf-8").splitlines():
        head, _, rest = line.partition(" ")
        if line.startswith("["):
            golds = kinds[line.strip("[]")] = {}
        elif head == "gold":
            answers = golds[rest] = ([], [])
        elif head in ("right", "wrong"):
            answers[head == "wrong"].extend(rest.split(" ¦ "))
    return kinds


KINDS = read_kinds()


@pytest.mark.parametrize("behaviour", KINDS)
def test_other_wordings_are_judged_alike(behaviour):
    for gold, (right, wrong) in KINDS[behaviour].items():
        assert [answer for answer in right + wrong if grade(rf"\boxed{{{answer}}}", gold)] == right, gold


def test_a_vote_keeps_apart_what_a_gold_would():
    classes = [
        ["5", "5 cm", "x = 5", r"\text{The answer is } 5", "2 + 3 = 5", "5th", "5 eggs"],
        [r"5 \text{ km north}", "5 north"],
        [r"5 \text{ km south}"],
        [r"5 \text{ is impossible}"],
        [r"5 \text{ bogus}"],
        ["2 + 2 = 5"],
        ["x = 1, y = 2", "y = 2, x = 1", "(1, 2)", "(y, x) = (2, 1)"],
        ["x = 2, y = 1"],
        ["x > 5", r"(5, \infty)", r"\{t : t > 5\}"],
        ["Yes", r"\text{Yes, it can}"],
        [r"\text{Yes or no}"],
        ["4:30 pm"],
        ["4:30 am"],
        ["x + y = 0"],
        ["x - y = 0"],
        [r"\lfloor n/2 \rfloor + 1", r"\lfloor (n+2)/2 \rfloor"],
        [r"\lfloor n/3 \rfloor + 1"],
        ["1"],
        ["|x|"],
        ["x"],
    ]
    keys = [{shared_grader().candidate(answer).result() for answer in equal} for equal in classes]
    assert [len(own) for own in keys] == [1] * len(classes)
    assert len(set.union(*keys)) == len(classes)
