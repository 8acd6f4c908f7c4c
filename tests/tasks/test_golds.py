import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curverl import grade
from curverl.grading.golds import _MAY_BE_WRAPPED, _unwrapped, alternatives
from curverl.tasks import dataset
from curverl.tasks.columns import Needs
from curverl.tasks.settings import ColumnSettings
from tests.helpers import read_lines, shared, write_lines


def golds(tmp_path, stored, column="answer", maths=True, **settings):
    path = write_lines(tmp_path / "a.jsonl", [{"problem": "Q", column: gold} for gold in stored])
    return [
        problem.gold
        for problem in dataset.load(str(path), ColumnSettings(**settings), Needs("maths" if maths else "text")).problems
    ]


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("<think>Perhaps \\boxed{8}.</think>\n<answer>\n9\n</answer>", "9"),
        (r"<answer>$\boxed{9}$</answer>", "9"),
        ('"9"', "9"),
        (r'"\\frac{1}{9}"', r"\frac{1}{9}"),
        (r'"\frac{1}{9}"', r"\frac{1}{9}"),
        (r'"x \neq 9"', r"x \neq 9"),
        (r'"\u03c0"', "π"),
        ('"a" or "b"', '"a" or "b"'),
        ("4 + 5 = 9\n#### 9\nThe answer is: 9", "9"),
        ("Halve it. So the answer is 4.5.", "4.5"),
        ("Add.\nFinal Answer: The final answer is $x+9$. I hope it is correct.", "x+9"),
        ("Add.\n**Answer:** 9", "9"),
        ("The answer is **9**.", "9"),
        ("The answer is 1, 2, ...", "1, 2, ..."),
        (r"It has the zeros $\boxed{4}$ and $\boxed{-1}$.", "4, -1"),
        (r"\boxed{1}, \boxed{2}, \text{ and } \boxed{3}", "1, 2, 3"),
        (r"$x = \boxed{2}$ or $x = \boxed{3}$", "2, 3"),
        (r"$\boxed{\frac12}$ or $\boxed{3}$", r"\frac12, 3"),
        (r"The least is \boxed{2} and the greatest is \boxed{8}.", "2, 8"),
        ("(a) \\boxed{2}\n(b) \\boxed{8}", "2, 8"),
        (r"$\boxed{2\frac{1}{4}}$, or $\boxed{2.25}$", "2.25"),
        (r"\boxed{2} metres, or \boxed{200} cm", "200"),
        (r"$\boxed{\frac13} \approx \boxed{0.33}$", "0.33"),
        (r"$\boxed{3^2} = \boxed{9}$", "9"),
        (r"One side is \boxed{3}, so the area is \boxed{9}.", "9"),
        (r"We get \boxed{9}. Counting pairs and halving, we again get \boxed{9}.", "9"),
        ("\\boxed{9}\n\\boxed{9}", "9"),
        (r"With a side of \boxed{3}, the answer is \boxed{9}", "9"),
        (b"9", "9"),
        (np.float32(0.7), "0.7"),
        (2**-30, repr(2**-30)),
        ([["4", "5"]], "4, 5"),
    ],
)
def test_a_gold_stands_for_its_final_answer(gold, answer):
    assert alternatives(gold) == (answer,)


def test_one_of_several_boxes_is_not_the_answer():
    gold = r"Its zeros are $\boxed{4}$ and $\boxed{-1}$."
    assert [grade(rf"\boxed{{{answer}}}", gold) for answer in ("-1", "4", "-1, 4")] == [False, False, True]


def test_real_solutions_give_their_published_answers():
    rows = read_lines(shared("data/math500.jsonl"))
    assert [alternatives(row["solution"]) for row in rows] == [(row["answer"].strip(),) for row in rows]


pieces = [r"\boxed{", "}", "9", " and ", " or ", '"', "'", "[", "]", "####", "<answer>", "</answer>", "answer is "]
texts = st.lists(st.sampled_from([*pieces, "$", ".", "\n", "\\", ",", " "])).map("".join)
scalars = texts | st.text() | st.binary() | st.floats() | st.integers() | st.decimals() | st.none()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5))
def test_reading_a_gold_twice_changes_nothing(gold):
    assert alternatives(read := alternatives(gold)) == read
    assert all(isinstance(text, str) and text for text in read)


@given(texts)
def test_the_quick_look_for_a_wrapping_misses_none(text):
    assert _MAY_BE_WRAPPED.search(text) or _unwrapped(text) == text


def test_a_gold_that_cannot_be_printed_accepts_nothing():
    endless = []
    endless.append(endless)
    assert [alternatives(gold) for gold in (endless, 10**5000, b"\xff")] == [(), (), ()]


def test_a_users_grader_gets_the_plain_reading(tmp_path):
    kept = ['"9"', "<answer>9</answer>", "The answer is 9", [[1, 2], [3]], {"a": [1]}]
    read = ["x #### y", r"\boxed{1} and \boxed{2}", "['b']", 5, [1, 2], []]
    assert golds(tmp_path, kept + read, maths=False) == [*kept, "y", "2", "b", "5", ["1", "2"]]


@pytest.mark.parametrize("maths", [True, False])
def test_raw_golds_stay_as_stored(tmp_path, maths):
    stored = ["x #### y", [], 0, "", False, [[1], [2]], " 1 "]
    assert golds(tmp_path, [None, *stored], maths=maths, raw_gold=True) == stored


def test_the_data_command_reads_golds_for_the_grader_without_starting_it(cli, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"problem": "Q", "answer": "<answer>9</answer>"}])
    assert '"gold": "9"' in cli("data", path, "--json").out
    assert '"gold": "<answer>9</answer>"' in cli("data", path, "--json", "--grader", "absent.py:f").out
    assert "--grader: expected math" in cli("data", path, "--grader", "maths").err


def test_a_long_solution_is_kept_unless_it_is_prose_for_the_maths_grader(tmp_path, caplog):
    formula = r"\frac{\sqrt{7} - \sqrt{2}}{3} + \frac{\pi^4}{90} \text{ square metres}"
    prose = "We add the two numbers and then take half of what we get."
    assert golds(tmp_path, [formula, prose], "solution") == [formula]
    assert "1 row with no gold (line 2)" in caplog.text
    assert golds(tmp_path, [formula, prose], "solution", maths=False) == [formula, prose]


@pytest.mark.parametrize(
    ("gold", "warns"),
    [
        ("Two threes make 3 + 3 = 6.", True),
        ("把两个数加起来，所以结果是六。", True),
        ({"value": 6}, True),
        ("no real solutions", False),
        ("12 square units.", False),
        (r"a \sin x + b \cos x = \frac{ab + bc + ca}{2} \text{ for all real } x", False),
    ],
)
def test_golds_that_no_box_can_match_are_warned_of(tmp_path, caplog, gold, warns):
    assert golds(tmp_path, [gold], maths=False) == [gold]
    assert not caplog.text
    golds(tmp_path, [gold])
    assert ("no box can match" in caplog.text) == warns
