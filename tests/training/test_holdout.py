import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

import curverl
from curverl.tasks.dataset import Dataset, Problem
from curverl.tasks.holdout import hold_out
from tests.helpers import flags, metrics, read_lines, write_lines

pytestmark = pytest.mark.usefixtures("no_report")


def held(texts, count):
    whole = Dataset("a", None, [Problem(number, text, "") for number, text in enumerate(texts)], {})
    return [[problem.text for problem in part.problems] for part in hold_out(whole, count)]


@given(st.lists(st.sampled_from(["a b", "A  B", "c", "C", "d"])), st.integers(1, 4))
def test_copies_stay_together_whatever_the_order(copies, count):
    rest, aside = held(texts := [*copies, *"vwxyz"], count)
    assert (sorted(rest + aside), len(aside)) == (sorted(texts), count)
    assert not {text[0].lower() for text in rest} & {text[0].lower() for text in aside}
    assert sorted(held(texts[::-1], count)[1]) == sorted(aside)


def test_held_out_problems_are_evaluated_and_never_trained_on(recipe, tmp_path, cli, caplog):
    rows = [{"problem": f"{n}?", "answer": "1", "level": n} for n in range(10)]
    recipe |= {"data": write_lines(tmp_path / "a.jsonl", rows), "holdout": 3, "shaping": "length=0.1", "steps": 2}
    asked = set()
    with caplog.at_level(logging.WARNING):
        run = curverl.train(recipe, grader=lambda completion, problem, row: asked.add(problem) or completion < "4")
    assert not caplog.records
    aside = read_lines(run / "holdout.jsonl")
    assert len(aside) == 3 and all(row in rows for row in aside)
    assert {s["problem"] for s in read_lines(run / "after/samples.jsonl")} == {row["problem"] for row in aside}
    assert {s["problem"] for s in read_lines(run / "completions.jsonl")}.isdisjoint(row["problem"] for row in aside)
    assert len(asked) == 10

    recipe |= {"out": tmp_path / "other", "seed": 1, "grader": "exact"}
    assert "pass@1" in cli("train", *flags(recipe)).out
    assert read_lines(tmp_path / "other/holdout.jsonl") == aside
    assert cli("train", *flags(recipe | {"steps": 3})).code == 0
    assert metrics(recipe["out"])[-1]["unanswered"] < 0.5
    assert "--holdout" in cli("train", *flags(recipe | {"steps": 3, "holdout": 2})).err
    same = {key: recipe[key] for key in ("instruction", "grader", "max_new_tokens", "precision")}
    curverl.evaluate(same, model=recipe["out"], data=recipe["out"] / "holdout.jsonl", out=tmp_path / "e")
    again, after = (read_lines(folder / "samples.jsonl") for folder in (tmp_path / "e", recipe["out"] / "after"))
    assert again == after
    assert json.loads(cli("score", recipe["out"] / "after", "--json").out)["pass@1"]


def test_a_holdout_of_everything_is_refused(recipe):
    with pytest.raises(ValueError, match="leaves none of the 10"):
        curverl.train(recipe, holdout=10)
