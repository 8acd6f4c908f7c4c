import json

import pyarrow.parquet
import pytest

from curverl.integrations.verl import compute_score
from curverl.tasks import dataset
from curverl.tasks.columns import Needs
from curverl.tasks.settings import ColumnSettings
from tests.helpers import read_lines, write_lines

GOLDS = ["<answer>9</answer>", {"tests": [1, 2]}, [[1, 2], [3]], ["a", "b"], 7]
RECORDER = """
import json, pathlib

def record(completion, gold, row, problem):
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as file:
        print(json.dumps([gold, row, problem]), file=file)
    return 1
"""


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    (path := tmp_path_factory.mktemp("grader") / "recorder.py").write_text(RECORDER)
    return path


def exported(cli, source, *flags):
    assert cli("data", source, "--to-verl", source.with_suffix(".parquet"), *flags).code == 0
    rows = pyarrow.parquet.read_table(source.with_suffix(".parquet")).to_pylist()
    return [{"ground_truth": row["reward_model"]["ground_truth"], "extra_info": row["extra_info"]} for row in rows]


@pytest.mark.parametrize("flags", [[], ["--grader", "g.py:r"], ["--raw-gold"]])
def test_a_users_grader_gets_in_verl_what_it_gets_in_training(cli, tmp_path, recorder, flags):
    rows = [{"problem": f"Q{n}", "answer": gold, "level": [n, "hard"][n % 2]} for n, gold in enumerate(GOLDS)]
    source = write_lines(tmp_path / "a.jsonl", rows)
    for row in exported(cli, source, *flags):
        compute_score(solution_str="x", grader=f"{recorder}:record", **row)
    loaded = dataset.load(str(source), ColumnSettings(raw_gold="--raw-gold" in flags), Needs("text"), keep_rows=True)
    seen = read_lines(recorder.with_name("seen.jsonl"))[-len(rows) :]
    assert seen == [[problem.gold, problem.row, problem.text] for problem in loaded.problems]
    assert [gold for gold, _, _ in seen[:4]] == GOLDS[:4]


def test_other_files_hand_over_their_ground_truth_and_extra_info(recorder):
    compute_score("d", "x", json.dumps({"a": 1}), {"index": 3}, grader=f"{recorder}:record")
    assert read_lines(recorder.with_name("seen.jsonl"))[-1] == ['{"a": 1}', {"index": 3}, ""]


@pytest.mark.parametrize("odd_one", ["9", {"a": 1}])
def test_the_maths_grader_reads_golds_of_mixed_kinds(cli, tmp_path, odd_one):
    golds = [r"\frac{18}{2}", ["8", "9"], 9, odd_one]
    rows = exported(cli, write_lines(tmp_path / "a.jsonl", [{"problem": "Q", "answer": gold} for gold in golds]))
    for answer, score in ("9", 1), ("7", 0):
        assert [compute_score(solution_str=rf"\boxed{{{answer}}}", **row)["score"] for row in rows[:3]] == [score] * 3


def test_an_export_warns_of_what_verl_will_not_apply(cli, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"problem": "Q", "answer": "9"}])
    assert "--response-prefix" in cli("data", source, "--to-verl", tmp_path / "a.parquet", "--response-prefix=So").err
