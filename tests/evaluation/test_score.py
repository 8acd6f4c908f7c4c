import json
import random

import pytest

from tests.helpers import GRADERS, read_lines, shared, write_lines


def samples(problem, gold, *answers, **more):
    return [{"problem_id": problem, "gold": gold, "completion": a and rf"\boxed{{{a}}}", **more} for a in answers]


ROWS = [
    *samples(1, "1/2", "0.5", r"\frac12", "3", "", "", ""),  # The equal answers win, and blanks do not vote.
    *samples("b", 7, "7", "7", "8", "8"),  # a tie
    *samples(3, "2", "1", "1", "1", "1"),
    *samples(4, "x+1", "x+1", "1+x", "x+1", "x+1"),
]


@pytest.fixture
def score(cli, tmp_path):
    def run(rows, *more):
        code, out, err = cli("score", write_lines(tmp_path / "s.jsonl", rows), "--json", *more)
        return json.loads(out) if code == 0 else err

    return run


def test_figures_are_right_in_any_row_order(score):
    result = score(ROWS, "--k", "1,4")
    values = {name: figure["value"] for name, figure in result.items()}
    assert values["pass@1"] == pytest.approx((1 / 3 + 1 / 2 + 0 + 1) / 4)
    assert values["pass@4"] == pytest.approx((14 / 15 + 1 + 0 + 1) / 4)
    assert values["majority@4"] == pytest.approx((11 / 15 + 1 / 2 + 0 + 1) / 4, abs=0.01)
    assert [values[name] for name in ("never_solved", "solved_at_most_half", "solved_over_half", "always_solved")] == [
        0.25,
        0.5,
        0,
        0.25,
    ]
    assert all(0 <= f["low"] <= f["value"] <= f["high"] <= 1 for f in result.values())
    assert score(random.Random(0).sample(ROWS, len(ROWS)), "--k", "1,4") == result


def test_benchmarks_count_equally(score):
    result = score(
        samples(1, 1, "1", benchmark="a") + samples(1, 2, "1", benchmark="b") + samples(2, 2, "1", benchmark="b")
    )
    assert result["pass@1"]["value"] == 0.5
    assert result["benchmarks"]["a"]["pass@1"] == {"value": 1, "low": 0, "high": 1}


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        (ROWS, ["--k", "5"], "pass@5 needs 5 samples of every problem, but problem '3' has 4"),
        (ROWS + samples(3, "9", "9"), [], "line 19: problem '3' has the gold '9'"),
        ([*ROWS[:2], {"problem_id": 1, "gold": "1/2"}], [], "line 3: no 'completion'"),
        (samples(1, "", "1"), [], "line 1: the gold is empty"),
        (samples(1, "1", None), [], "line 1: completion must be text"),
        ([], [], "no samples"),
        (ROWS, ["--k", "0"], "--k"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_scored_is_named(score, rows, more, message):
    assert message in score(rows, *more)


def test_a_damaged_line_is_reported_and_a_half_written_last_one_dropped(cli, tmp_path):
    path = write_lines(tmp_path / "s.jsonl", ROWS)
    clean, expected = path.read_text(), cli("score", path).out
    path.write_text(clean + '{"problem_id": 1, "go')
    code, out, err = cli("score", path)
    assert (code, out, "line 19: dropped" in err) == (0, expected, True)
    path.write_bytes((clean + '{"completion": "é').encode()[:-1])
    assert cli("score", path) == (code, out, err)
    path.write_text('{"problem_id": 1, "go\n' + clean)
    code, out, err = cli("score", path)
    assert (code, out, "line 1:" in err) == (2, "", True)


def test_a_spreadsheet_of_samples_scores_the_same(cli, tmp_path):
    lines = ["\ufeffRun 3", "Problem ID;Gold;Completion", *(";".join(map(str, row.values())) for row in ROWS)]
    (tmp_path / "s.csv").write_text("\r\n".join(lines))
    assert cli("score", tmp_path / "s.csv") == cli("score", write_lines(tmp_path / "s.jsonl", ROWS))


def test_other_graders_need_no_box(score):
    rows = [{"problem_id": 1, "gold": "2", "completion": text} for text in ("2", "2", "7")]
    for grader in f"{GRADERS}:low_digit", "math-verify":
        result = score(rows, "--grader", grader)
        assert (result["pass@1"]["value"], result["majority@3"]["value"]) == (2 / 3, 1)


def test_real_aime_samples_give_the_published_figures(score):
    problems = read_lines(shared("data/samples_aime2025_Qwen3-4B.jsonl"))
    result = score(
        [
            row
            for p in problems
            for row in samples(p["problem_num"], p["gold_answer"], *(answer or "" for answer, _ in p["all_answers"]))
        ]
    )
    assert (result["pass@1"]["value"], result["majority@80"]["value"]) == pytest.approx((0.6554, 0.7333), abs=5e-5)
