import json
import shutil
from itertools import combinations
from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curverl.stats.passk import mixed_at_k
from curverl.tasks.tables import read_file
from tests.helpers import ROOT, read_lines, write_lines

V1 = ROOT / "tests/released/v1"
DATA = [{"question": f"Say {p}, “é”", "answer": str(p), "note": f"a,\n{p}"} for p in range(5)]
SAMPLES = [
    {"problem_id": p, "problem": row["question"], "gold": p, "completion": str(p if i < p else -1)}
    for p, row in enumerate(DATA)
    for i in range(4)
]  # Problem p is solved p times in 4.


@given(st.integers(2, 9).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.integers(2, n))))
def test_the_share_of_mixed_groups_is_their_count_among_all_subsets(case):
    n, c, k = case
    mixed = sum(len(set(group)) == 2 for group in combinations([1] * c + [0] * (n - c), k))
    assert mixed_at_k(n, c, k) == pytest.approx(mixed / comb(n, k), abs=1e-12)


def test_score_says_what_share_of_groups_has_a_gradient(cli, tmp_path):
    command = "score", write_lines(tmp_path / "s.jsonl", SAMPLES), "--grader", "exact"
    assert "at --rollouts 4, in %: 60.0 (" in cli(*command, "--rollouts", 4).out
    result = json.loads(cli(*command, "--rollouts", 2, "--json").out)
    assert result.pop("useful_groups@2")["value"] == pytest.approx((3 + 4 + 3) / 6 / 5)
    assert result == json.loads(cli(*command, "--json").out)
    assert "--rollouts 8 needs 8 samples of every problem, and one has only 4" in cli(*command).out
    assert "needs 5 samples" in cli(*command, "--rollouts", 5, "--json").err
    write_lines(tmp_path / "s.jsonl", SAMPLES * 2)
    assert "at --rollouts 8, in %: 60.0 (" in cli(*command).out


@pytest.fixture
def keep(cli, tmp_path):
    def run(data, samples, bounds="1/4:0.5"):
        (out := tmp_path / "kept.jsonl").unlink(missing_ok=True)
        source, rates = write_lines(tmp_path / "d.jsonl", data), write_lines(tmp_path / "s.jsonl", samples)
        code, _, err = cli("data", source, "--grader", "exact", "--rates", rates, f"--keep={bounds}", "--to", out)
        assert out.exists() == (code == 0)
        return read_lines(out) if code == 0 else err

    return run


def test_problems_in_range_are_kept_whole_wherever_their_rows_have_moved(keep):
    assert keep(DATA, SAMPLES) == DATA[1:3]
    assert keep(DATA[::-1], SAMPLES) == DATA[2:0:-1]
    assert keep([{"question": "No gold"}, *DATA[2:]], SAMPLES, ":0.75") == DATA[2:4]
    assert keep(DATA, SAMPLES[:12], "0.1:") == DATA[1:3]


def test_samples_without_texts_match_by_id_where_the_golds_agree(keep):
    bare = [{key: value for key, value in row.items() if key != "problem"} for row in SAMPLES]
    named = [row | {"idx": p} for p, row in enumerate(DATA)][::-1]
    assert (keep(DATA, bare), keep(named, bare)) == (DATA[1:3], named[2:4])
    assert "do not single out rows" in keep(DATA[::-1], bare)
    assert "do not single out rows" in keep([r | {"answer": "1"} for r in named], [r | {"gold": 1} for r in bare])


@pytest.mark.parametrize("change", [{"question": "Why?"}, {"answer": "9"}])
def test_rates_of_other_problems_are_refused(keep, change):
    assert "is of other problems: it lacks 1 of the 5" in keep([DATA[0] | change, *DATA[1:]], SAMPLES)


@pytest.mark.parametrize("bounds", ["0.5", "0.9:0.1", "10:90", "-1:1", "1/0:1", "nan:1", "", "0.3:0.4"])
def test_a_range_that_keeps_nothing_is_refused(keep, bounds):
    assert "--keep" in keep(DATA, SAMPLES, bounds)


def test_an_evaluations_own_verdicts_count_from_the_benchmark_that_the_data_is(cli, tmp_path):
    source, folder = V1 / "problems.jsonl", shutil.copytree(V1 / "evaluation", tmp_path / "e")
    _, out, err = cli("data", source, "--rates", folder, "--keep", "0.5:1", "--json")
    assert [(row["problem_id"], row["pass_rate"]) for row in map(json.loads, out.splitlines())] == [(0, 0.5), (1, 0.5)]
    assert "no samples of 7 of the 10 problems" in err
    assert "--keep needs pass rates" in cli("data", source, "--keep", "0:1").err
    (folder / "eval.json").unlink()
    assert "unfinished" in cli("data", source, "--rates", folder).err


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv", ".tsv"])
def test_each_format_holds_every_column_and_no_file_is_overwritten(cli, tmp_path, suffix):
    rows = [*DATA[:4], DATA[4] | {"late": "007"}]
    source, out = write_lines(tmp_path / "d.jsonl", rows), tmp_path / f"out{suffix}"
    assert [cli("data", source, "--to", out).code for _ in range(2)] == [0, 0]
    assert "exists and holds something else" in cli("data", source, "--to", out, "--limit", 1).err
    assert [{k: v for k, v in row.items() if v} for _, row in read_file(out, lambda cells: "note" in cells)] == rows


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("o.csv", [[1], [2]], "'more' holds more than text"),
        ("o.csv", ["=1+1", ""], "would run '=1+1' as a formula"),
        ("o.parquet", [1, "a"], "cannot hold the column 'more'"),
        ("o.xlsx", [1, 2], "name a file that ends in"),
    ],
)
def test_what_a_format_would_spoil_is_named(cli, tmp_path, name, cells, message):
    source = write_lines(tmp_path / "d.jsonl", [row | {"more": cell} for row, cell in zip(DATA, cells, strict=False)])
    assert message in cli("data", source, "--to", tmp_path / name).err
