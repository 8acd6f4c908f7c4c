import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curverl import grade
from curverl.grading.boxes import last_box
from curverl.grading.math.notation import normalise
from curverl.grading.math.reading import PLAIN, read, read_answer
from curverl.grading.registry import shared_grader
from curverl.tasks import dataset
from curverl.tasks.settings import ColumnSettings
from tests.helpers import read_lines, shared

# gold: (right answers, wrong answers)
CASES = {
    27.0: (["27", "27.00", r"\frac{54}{2}"], ["27.1", "270"]),
    "1/3": ([r"\dfrac13", r"0.\overline{3}", "0.3333333"], ["0.33", "3"]),
    "4.5e33": ([r"4.5\times10^{33}", "45e32", r"4.5 \cdot 10^{33}"], [r"4.5\times10^{32}", "4.5"]),
    "2e-12": ([r"2\times 10^{-12}", "0.000000000002"], ["3e-12", "0"]),
    "123456789012345678901": (["123,456,789,012,345,678,901"], ["123456789012345678902"]),
    "1,000": (["1000", "1{,}000", r"1\,000", r"\$1,000"], ["1", "100"]),
    "101_2": (["101_{2}", "101"], ["101_3", "110_2"]),
    "-7": (["−7", "- 7", "x = -7"], ["7", "-7, 7"]),
    "B": (["(B)", r"\text{(B)}", r"\textbf{B}"], ["C", "A, B"]),
    "12": ([r"12\text{ cm}", "12 dollars", r"12^\circ"], ["12x", r"12 \text{ million}", "12 or 13", "12!"]),
    "3000000": ([r"3\text{ million}"], [r"3\text{ billion}", "3"]),
    r"5\text{ cm}": (["5", "5 cm"], [r"5\text{ km}"]),
    r"\{1,2,3\}": (["3, 1, 2", r"\{2,3,1\}"], ["1, 2", r"\{1,2,3,4\}"]),
    "(1,2)": ([r"\left(1, \frac42\right)"], ["(2,1)", "[1,2]", "(1,2,3)"]),
    r"(-\infty, 3]": ([r"x \le 3", "(−∞, 3]"], [r"(-\infty, 3)", "x < 3"]),
    r"\begin{pmatrix}1&2\\3&4\end{pmatrix}": (
        [r"\begin{bmatrix} 1 & 2 \\ 3 & 4.0 \end{bmatrix}"],
        [r"\begin{pmatrix}1&3\\2&4\end{pmatrix}"],
    ),
    "y = 2x + 1": (["y = 1 + 2x", "2x - y + 1 = 0"], ["y = 2x - 1"]),
    r"\text{east}": (["East", r"\text{East}"], ["seat", "west"]),
    "np.sqrt(2)/2": ([r"\frac{1}{\sqrt{2}}", "√2/2"], [r"\sqrt2", "0.7"]),
    "2**10": (["1024"], ["20"]),
    r"2\pi": ([r"\pi + \pi", "2π", "6.2831853"], ["2", "6.28"]),
    "(x+1)^2": (["x^2+2x+1"], ["x^2+1", "(y+1)^2"]),
    "3:5:7": (["3 : 5 : 7"], ["3:7:5", "3/35"]),
    "n!": (["n(n-1)!"], ["(n-1)!"]),
    r"\pi": ([r"4\arctan 1"], [r"\pi + 10^{-400}", r"\pi \cos(10^{-200})"]),
}


@pytest.mark.parametrize("gold", CASES)
def test_answers_are_judged_by_value(gold):
    right, wrong = CASES[gold]
    assert [answer for answer in right + wrong if grade(rf"So \boxed{{{answer}}}.", gold)] == right


@pytest.mark.parametrize("name", ["grading.jsonl", "grading-more.jsonl"])
def test_the_collected_cases_come_out_right(name):
    cases = read_lines(shared(f"cases/{name}"))
    assert [case for case in cases if grade(case["completion"], case["gold"]) != case["correct"]] == []


def test_real_completions_get_their_known_score():
    rows = read_lines(shared("data/completions_qwen_math_100x8.jsonl"))
    assert sum(grade(completion, row["gt"]) for row in rows for completion in row["response"]) == 737


@pytest.mark.parametrize(
    ("completion", "box"),
    [
        (r"\boxed{3}, no: \boxed{4}", "4"),
        (r"\boxed{\frac{1}{2}} and \boxed{\frac{3}{", r"\frac{1}{2}"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        (r"$\boxed 5$", "5"),
        ("The answer is 4.", None),
    ],
)
def test_the_last_complete_box_is_the_answer(completion, box):
    assert last_box(completion) == box


@pytest.mark.parametrize("gold", [["1/2", "7"], (0.5, 7), str([r"\frac12", "7"])])
def test_any_alternative_is_accepted(gold):
    assert [grade(rf"\boxed{{{answer}}}", gold) for answer in ("0.5", "7", "1/2, 7")] == [True, True, False]


@pytest.mark.parametrize("gold", ["", " ", None, float("nan"), [], [""], "{}", r"\frac{", r"\boxed{}"])
def test_an_unreadable_gold_rewards_nothing(gold):
    assert not any(grade(rf"\boxed{{{answer}}}", gold) for answer in ("", " ", "0", "1", "x", "nan", "None", "{}"))


def test_minervas_e_notation_accepts_powers_of_ten():
    golds = [
        problem.gold for problem in dataset.load(str(shared("data/minerva_math.jsonl")), ColumnSettings()).problems
    ]
    written = {gold: re.fullmatch(r"(-?[\d.]+)e([-+]?\d+)", gold) for gold in golds}
    verdicts = [
        grade(rf"\boxed{{{written[gold][1]} \times 10^{{{written[gold][2]}}}}}", gold)
        for gold in golds
        if written[gold]
    ]
    assert verdicts == [True] * 58


def test_equal_answers_are_one_candidate():
    classes = [
        ["1/2", "0.5", r"\frac{2}{4}", r"\sin(\pi/6)"],
        [r"\sqrt{8}", r"2\sqrt2"],
        ["x+1", "1+x"],
        ["2.83"],
        ["1, 2", r"\{2,1\}"],
        ["(1,2)"],
    ]
    keys = [{shared_grader().candidate(answer).result() for answer in equal} for equal in classes]
    assert [len(own) for own in keys] == [1] * len(classes)
    assert len(set.union(*keys)) == len(classes)


@given(st.from_regex(PLAIN, fullmatch=True))
def test_a_plain_number_needs_no_normalising(text):
    assert read_answer(text) == read(normalise(text))


@given(st.fractions(max_denominator=10**6), st.fractions(max_denominator=10**6))
def test_exact_values_compare_exactly(a, b):
    assert grade(rf"\boxed{{\frac{{{3 * a.numerator}}}{{{3 * a.denominator}}}}}", str(a))
    assert grade(rf"\boxed{{{a}}}", str(b)) == (a == b)
