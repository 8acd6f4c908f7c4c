import json

import pytest

import curverl.workflows.compare  # noqa: F401  It keeps its own report, if it is imported before `no_report` acts.
from curverl.workflows import demo
from tests.helpers import GRADERS, flags, metrics, shared


@pytest.mark.usefixtures("no_report")
def test_compare_pairs_seeds_resumes_and_gives_verdicts(recipe, cli, tmp_path):
    (tmp_path / "rules.py").write_text("def idle(p):\n    return 0\n")
    recipe |= {"steps": 12, "eval_data": "arithmetic-test", "eval_limit": 10, "rule_options": "k=2"}
    command = ["compare", *flags(recipe), "--rules", f"passk,{tmp_path}/rules.py:idle", "--seeds"]
    assert "problems alone" in cli(*command, 1).out
    first = metrics(tmp_path / "run/passk-seed0")
    code, out, _ = cli(*command, 3)
    assert code == 0
    assert metrics(tmp_path / "run/passk-seed0") == first
    starts = {
        name: metrics(tmp_path / "run" / name)[0]["entropy"]
        for name in ("passk-seed1", "rules-idle-seed1", "passk-seed2")
    }
    assert starts["passk-seed1"] == starts["rules-idle-seed1"] != starts["passk-seed2"]
    verdicts = {
        row["figure"]: row["verdict"] for row in json.loads((tmp_path / "run/compare.json").read_text())["differences"]
    }
    assert (verdicts["pass@1"], verdicts["pass@8"]) == ("higher", "no difference shown")
    assert "no difference shown" in out
    assert "rules-idle-seed2 after" in (tmp_path / "run/report.html").read_text()


def test_the_demo_prints_and_stores_before_and_after(cli, tiny_model, tmp_path, monkeypatch):
    small = {"model": tiny_model, "steps": 2, "eval": demo.RECIPE["eval"] | {"limit": 4}, "grader": f"{GRADERS}:always"}
    monkeypatch.setattr(demo, "RECIPE", demo.RECIPE | small)
    code, out, _ = cli("demo", "--out", tmp_path / "demo")
    assert (code, out.count("100.0 (")) == (0, 4)
    assert json.loads((tmp_path / "demo/after/eval.json").read_text())["pass@8"]["value"] == 1
    assert (tmp_path / "demo/report.html").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("by-problem.json", '{"a": [0.125, 0.5], "b": [0.5, 1], "c": [0]}'),
        ("by-step.json", "[[0.125, 0.5, 0], [0.5, 1]]"),
        ("table.csv", "Step;Pass rate\n2;0.5\n1;0.125\n1;0.5\n1;0\n2;1\n"),
    ],
)
def test_weights_shows_what_each_rule_would_do(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    code, out, _ = cli("weights", tmp_path / name, "--rules", "curverl,maxrl", "--out", tmp_path / "w.svg")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert (code, rows["1/8"], rows["4/8"]) == (
        0,
        ["20.0%", "1", "(50%)", "8", "(67%)"],
        ["40.0%", "0.5", "(50%)", "2", "(33%)"],
    )
    assert "maxrl" in (tmp_path / "w.svg").read_text()


def test_weights_reads_a_run_and_a_real_history(cli, recipe, tmp_path, no_report):
    cli("train", *flags(recipe))
    assert "16 pass rates in 4 steps" in cli("weights", recipe["out"], "--out", tmp_path / "w.svg").out
    assert (
        "weight collapse"
        in cli("weights", shared("data/deepscaler_sub_pass_rates.json"), "--out", tmp_path / "w.svg").out
    )


def test_weights_refuses_percentages(cli, tmp_path):
    (tmp_path / "a.json").write_text('{"q7": [25]}')
    assert "problem 'q7': '25' is not a pass rate" in cli("weights", tmp_path / "a.json").err


def test_doctor_checks_what_is_installed(cli):
    code, out, _ = cli("doctor")
    assert (code, "supported; CurveRLTrainer imports" in out) == (0, True)


def test_compare_says_when_nothing_was_learnt(recipe, cli, no_report, monkeypatch):
    monkeypatch.setattr("curverl.workflows.compare.write_report", lambda *_: None)
    recipe |= {"steps": 1, "eval_data": "arithmetic-test", "eval_limit": 4, "grader": f"{GRADERS}:never"}
    _, out, err = cli("compare", *flags(recipe), "--rules", "curverl,grpo", "--seeds", 2)
    assert ("grpo learnt nothing in 2 of its 2" in err, "are identical" in err) == (True, True)
    assert "+0.0 to +0.0" not in out


@pytest.mark.parametrize(
    ("versions", "code", "said"),
    [
        ({"verl": "0.9.1", "trl": "0.27.0"}, 0, "note"),
        ({"verl": "0.8.0", "trl": "1.20.0"}, 1, "0.8.0, not supported; install verl 0.9.x\n"),
    ],
)
def test_doctor_asks_only_for_what_would_help(cli, monkeypatch, versions, code, said):
    for module in "workflows.doctor", "integrations":
        monkeypatch.setattr(f"curverl.{module}.version", lambda name: versions.get(name, "1"))
    for check in "_TORCH", "_TRL", "_VERL":
        monkeypatch.setattr(f"curverl.workflows.doctor.{check}", "print('works')")
    result = cli("doctor")
    assert (result.code, said in result.out) == (code, True)
