import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from curverl import grade
from curverl.grading.grader import Submission
from curverl.grading.registry import make_grader
from curverl.grading.settings import GraderSettings
from tests.helpers import GRADERS, start, wait_for, write_lines


def grader(name="math", **settings):
    return closing(make_grader(GraderSettings(grader=name, grader_workers=1, **settings)))


def children():
    return set(psutil.Process().children())


def test_a_bomb_costs_one_deadline_and_harms_no_answer_queued_behind_it():
    bombs = ["9^{9^{9^9}}", "(10^{9})!", "(" * 900 + "1" + ")" * 900]
    with grader(grader_timeout=2) as judge:
        asked = [judge.submit(Submission(rf"\boxed{{{answer}}}", r"2\sqrt{2}")) for answer in [*bombs, r"\sqrt{8}"]]
        verdicts = [verdict.result() for verdict in asked]
    assert [verdict.reward for verdict in verdicts] == [0, 0, 0, 1]
    assert [verdict.timed_out for verdict in verdicts] == [True, True, True, False]


def test_a_dead_worker_is_replaced_and_none_is_left():
    others = children()
    with grader() as judge:
        judge.submit(Submission(r"\boxed{\sqrt{4}}", "2")).result()
        (worker,) = children() - others
        worker.children()[0].kill()
        assert judge.submit(Submission(r"\boxed{\sqrt{9}}", "3")).result().reward == 1
    assert children() == others


def test_threads_get_the_same_verdicts():
    with ThreadPoolExecutor(6) as threads:
        verdicts = list(threads.map(lambda n: grade(rf"\boxed{{\sqrt{{{n}}}}}", "3"), range(6, 12)))
    assert verdicts == [n == 9 for n in range(6, 12)]


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("import curverl\nprint(curverl.grade(r'\\boxed{\\sqrt{16}}', 4))")
    assert subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True).stdout == "True\n"


def test_neither_answer_nor_gold_is_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in code, rf"\text{{{code}}}", f"1+{code}", rf"\begin{{vmatrix}}{code}\end{{vmatrix}}":
        assert not grade(rf"\boxed{{{text}}}", "x+1")
        assert not grade(r"\boxed{x+1}", text)
    assert not (tmp_path / "ran").exists()


def test_the_papers_grader_is_plain_math_verify():
    from math_verify import parse, verify

    cases = [("The answer is 4.", "4"), (r"\boxed{4.5\times10^{33}}", "4.5e33"), (r"$\frac12$", "0.5"), ("5", "4")]
    with grader("math-verify") as judge:
        ours = [judge.submit(Submission(*case)).result().reward for case in cases]
    assert (
        ours
        == [
            verify(
                parse(rf"\boxed{{{gold}}}", parsing_timeout=None),
                parse(text, parsing_timeout=None),
                timeout_seconds=None,
            )
            for text, gold in cases
        ]
        == [1, 0, 1, 0]
    )


def test_a_users_grader_gets_what_it_names():
    with grader(f"{GRADERS}:with_extras") as judge:
        assert judge.submit(Submission("c", "g", problem="p", row={"level": 3}, truncated=True)).result().reward == 1


def test_a_misbehaving_grader_gives_no_reward_and_says_why():
    reasons = {
        "hang": "more than 1 s",
        "die": "died",
        "nan": "'nan'",
        "text": "not a number",
        "raise": "KeyError",
    }
    with grader(f"{GRADERS}:misbehaving", grader_timeout=1) as judge:
        for completion, reason in reasons.items():
            verdict = judge.submit(Submission(completion, "g")).result()
            assert verdict.reward is None
            assert reason in verdict.failure
        assert judge.submit(Submission("fine", "g")).result().reward == 0.25


@pytest.mark.parametrize(
    ("name", "message"), [("unknown_argument", "completion, gold"), ("low_digits", "did you mean 'low_digit'")]
)
def test_a_grader_that_cannot_work_is_refused_at_once(name, message):
    with pytest.raises(ValueError, match=message), grader(f"{GRADERS}:{name}") as judge:
        assert judge.reads


def test_a_completion_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="4,000,000"):
        grade("x" * 4_000_001, "1")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a supervisor")
@pytest.mark.parametrize("end", ["kill", "deadline", "crash"])
def test_what_a_grader_starts_ends_with_it(tmp_path, end):
    (tmp_path / "g.py").write_text(
        "import os, pathlib, subprocess\n"
        "def r(c, g):\n"
        "    child = subprocess.Popen(['sleep', '100'], start_new_session=True)\n"
        f"    pathlib.Path(r'{tmp_path}', f'{{child.pid}}.pid').touch()\n"
        f"    {'os._exit(1)' if end == 'crash' else 'child.wait()'}\n"
    )
    samples = write_lines(tmp_path / "s.jsonl", [{"problem_id": 0, "gold": 1, "completion": "1"}])
    seconds = 1 if end == "deadline" else 90
    command = start("-m", "curverl", "score", samples, "--grader", f"{tmp_path}/g.py:r", "--grader-timeout", seconds)
    if end == "kill":
        wait_for(lambda: list(tmp_path.glob("*.pid")), command)
        command.kill()
    command.communicate(timeout=60)  # A child that lived on would hold its output open.
    pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert pids
    assert not any(map(psutil.pid_exists, pids))


def test_an_error_inside_the_maths_grader_is_a_logged_wrong_answer(monkeypatch, caplog):
    monkeypatch.setattr("curverl.grading.math.grader.is_right", lambda *_: 1 / 0)
    with grader() as judge:
        verdict = judge.submit(Submission(r"\boxed{1}", "1")).result()
    assert (verdict.reward, "ZeroDivisionError" in verdict.failure, "counts as wrong" in caplog.text) == (0, True, True)
