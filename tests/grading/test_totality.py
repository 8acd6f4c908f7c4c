import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.grading import cross_grade, distinct_golds
from curverl import grade
from curverl.grading.boxes import last_box
from curverl.grading.math import algebra
from curverl.grading.math.algebra import MathVerify
from curverl.grading.math.answers import TooCostly
from curverl.grading.math.equivalence import NeedsAlgebra, NoAlgebra, candidate_key, is_right
from tests.grading.test_wording import KINDS
from tests.helpers import shared

_PIECES = (
    r"\boxed{ \frac \sqrt \text{ \left( \right) \{ \} \\ \begin{pmatrix} \end{pmatrix} \begin{aligned} \end{aligned} "
    r"\pm \cup \in \% \$ \overline{ \times \approx \le \mid \forall \infty \circ 10^ 4,200 f(x) (x,y) (A) th "
    r"million cm per squared or and is Yes north eggs"
)
pieces = st.sampled_from([*_PIECES.split(), *"{}()[]^_=<>|!,;.:/&$  -+01239xeAB²½−√个"]) | st.characters()
WRITTEN = [text for golds in KINDS.values() for gold, both in golds.items() for text in (gold, *both[0], *both[1])]
written = st.sampled_from(WRITTEN)
spliced = st.builds(lambda a, cut, middle, b: a[:cut] + middle + b[cut:], written, st.integers(0, 30), pieces, written)
texts = st.lists(pieces, max_size=25).map("".join) | written | spliced


class Agreeable:
    """Lets a comparison go on where algebra would end it."""

    def equal(self, gold, answer):
        return True

    def number(self, expression):
        return 1

    def key(self, answer):
        return answer.text


@settings(max_examples=600)
@given(texts, texts)
def test_no_text_breaks_extraction_reading_or_comparison(answer, gold):
    assert (last_box(answer) or "") in answer
    for judge in NoAlgebra(), Agreeable():
        with contextlib.suppress(TooCostly, NeedsAlgebra):
            assert isinstance(is_right(answer, [gold], judge), bool)
        with contextlib.suppress(TooCostly, NeedsAlgebra):
            assert isinstance(candidate_key(answer, judge), str)


@given(texts, texts | st.floats() | st.integers() | st.none() | st.lists(texts, max_size=2))
def test_any_completion_and_gold_give_a_verdict(answer, gold):
    assert isinstance(grade(rf"\boxed{{{answer}}}", gold), bool)


def test_a_verdict_settled_in_place_is_the_one_that_algebra_gives():
    draw, settled = random.Random(0), 0
    for golds in KINDS.values():
        for gold, (right, wrong) in golds.items():
            answer = draw.choice(right + wrong)
            with contextlib.suppress(NeedsAlgebra):
                assert is_right(answer, [gold], NoAlgebra()) == is_right(answer, [gold], MathVerify())
                settled += 1
    assert settled > 40


def test_the_quick_estimate_changes_no_verdict(monkeypatch):
    texts = [r"\sqrt{8}", r"2\sqrt2", "2.828427", "2.8284", "(x+1)^2", "x^2+2x+1", r"\sin^2 x + \cos^2 x - 1", "0"]
    texts += ["10^{-400}", "2^{2000}", "4^{1000}", r"e^{i\pi}", "-1", r"\infty", "y = 2x"]
    texts += ["f(x)", "2f(x)", "f(x) + f(x)"]

    def verdicts():
        return [is_right(answer, [gold], MathVerify()) for answer in texts for gold in texts]

    quick = verdicts()
    monkeypatch.setattr(algebra, "_are_far_apart", lambda *_: False)
    assert quick == verdicts()
    assert sum(quick) > len(texts)


@pytest.mark.parametrize("answer", ["(" * 60 + "1" + ")" * 60, "(A) " + "1" * 4000])
def test_an_answer_past_a_limit_is_too_costly(answer):
    with pytest.raises(TooCostly):
        is_right(answer, ["1"], NoAlgebra())


def test_real_golds_graded_against_each_other_raise_nothing():
    names = ["olympiad_polaris.parquet", "math500.jsonl", "minerva_polaris.parquet", "gsm8k/test.jsonl"]
    golds = distinct_golds(str(shared(f"data/{name}")) for name in names)
    outcomes = list(cross_grade(golds, random.Random(0).sample(golds, 100), others=6))
    assert [outcome for outcome in outcomes if outcome[0] == "failed"] == []
    assert sum(outcome[:2] == ("ok", False) for outcome in outcomes) > 570
