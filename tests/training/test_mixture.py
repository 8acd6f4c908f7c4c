import json

import pytest
import tomli_w

import curverl
from tests.helpers import metrics, read_lines, same_weights, untimed, write_lines


@pytest.fixture
def mixed(recipe, tmp_path):
    """Both files number their problems from 0."""
    first = str(write_lines(tmp_path / "a.jsonl", [{"problem": f"{n}?", "answer": n} for n in range(5)]))
    second = str(write_lines(tmp_path / "b.jsonl", [{"q": f"{n}x", "answer": "x"} for n in range(3)]))
    tasks = [
        {"name": "low", "data": first, "weight": 3, "eval-data": first, "shaping": ["length=0.1"]},
        {"name": "echo", "data": second, "eval_data": second, "problem_column": "q", "grader": "exact"},
    ]
    tasks[1] |= {"response_prefix": "x", "stop": ["1"]}
    settings = {key: value for key, value in recipe.items() if key not in ("data", "limit")}
    (tmp_path / "r.toml").write_text(tomli_w.dumps(settings | {"tasks": tasks, "eval": {"samples": 4}}))
    return tmp_path / "r.toml"


def test_each_task_is_asked_graded_and_reported_in_its_own_way(mixed, cli):
    run = curverl.train(mixed)
    for row in metrics(run):
        assert row["reward"] == pytest.approx(0.75 * row["tasks/low/reward"] + 0.25 * row["tasks/echo/reward"])
    echoes, lows = (read_lines(run / f"before/samples-{name}.jsonl") for name in ("echo", "low"))
    assert all(s["reward"] == (s["completion"].strip() == "x") and "1" not in s["completion"][:-1] for s in echoes)
    assert all(s["reward"] == (s["completion"][:1] in tuple("0123")) for s in lows)
    assert any("1" in sample["completion"][:-1] for sample in lows)
    scores = json.loads((run / "after/eval.json").read_text())
    assert json.loads(cli("score", run / "after", "--stored-rewards", "--json").out) == scores
    echo = json.loads(cli("score", run / "after/samples-echo.jsonl", "--json").out)
    assert echo == scores["benchmarks"]["echo"]
    assert all(title in (run / "report.html").read_text() for title in ("Reward: echo", "Shaping: length"))
    assert [json.loads(line)["task"] for line in cli("data", mixed, "--json").out.splitlines()] == ["low"] * 5 + [
        "echo"
    ] * 3


@pytest.mark.usefixtures("no_report")
def test_a_mixture_resumes_exactly_and_refuses_another(mixed, tmp_path):
    settings = {"prompts": 3, "steps": 5}
    whole = curverl.train(mixed, out=tmp_path / "whole", **settings)
    curverl.train(mixed, **settings | {"steps": 2})
    assert same_weights(whole, run := curverl.train(mixed, **settings))
    assert untimed(whole) == untimed(run)
    mixed.write_text(mixed.read_text().replace("weight = 3", "weight = 2"))
    with pytest.raises(ValueError, match=r"low: weight was 3\.0 and is now 2\.0"):
        curverl.train(mixed, **settings)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([{"name": "a", "data": "d"}] * 2, "table 2 needs"),
        ([{"name": "a", "data": "d", "wieght": 1}], "table 1, unknown key 'wieght'; did you mean 'weight'"),
        ([{"name": "a", "data": "d", "weight": 0}], "weight"),
        ([], "--data is required"),
    ],
)
def test_a_bad_table_is_named(tasks, message):
    with pytest.raises(ValueError, match=message):
        curverl.TrainConfig.load(model="m", out="o", tasks=tasks)
