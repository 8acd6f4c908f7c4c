import io
import json
import logging
import re
import subprocess
import sys

import pytest
from rich.console import Console

from curverl import EvalConfig, TrainConfig, progress
from curverl.cli.flags import Parser
from curverl.cli.main import _COMMANDS
from curverl.tasks.builtin import HUB
from tests.helpers import ROOT, write_lines


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_flag_says_what_it_does_and_stands_in_the_docs(cli, monkeypatch, command):
    actions = []
    monkeypatch.setattr(Parser, "print_help", lambda parser: actions.extend(parser._actions))
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert [a.dest for a in actions if len((a.help or "").partition("Default:")[0].split()) < 2] == []
    documented = {flag for page in (ROOT / "docs").glob("*.md") for flag in re.findall(r"--[a-z-]+", page.read_text())}
    named = {a.option_strings[0].replace("--eval-", "--") for a in actions if a.option_strings}
    assert named - documented - {"-h", "--every"} == set()


def test_trains_help_opens_with_a_first_runs_flags_and_groups_the_rest(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--help")
    _, own, first, *others = re.split(r"\n(?=\w[^\n]*:\n)", capsys.readouterr().out)
    listed = [re.findall(r"^  (?:-h, )?(--[a-z-]+)", part, re.MULTILINE) for part in (own, first, *others)]
    assert (listed[0], listed[1][:3]) == (["--help", "--config"], ["--model", "--data", "--out"])
    assert max(map(len, listed)) < 20


def test_scoring_and_reporting_load_no_torch(tmp_path):
    samples = write_lines(tmp_path / "s.jsonl", [{"problem_id": 1, "gold": 1, "completion": "1"}])
    script = (
        "import sys, curverl, curverl.report.page; from curverl.cli.main import main\n"
        f"curverl.Estimator().step([[0, 1]]); assert main(['score', {str(samples)!r}]) == 0\n"
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "did you mean 'train'"),
        (["train", "--step", "3"], "did you mean '--steps'"),
        (["train", "--model", "m", "--data", "d"], "--out is required"),
        (
            ["train", "--model", "m", "--data", "d", "--out", "o", "--lr", "fast"],
            "--lr: Input should be a valid number",
        ),
        (["train", "--config", "missing.toml"], "missing.toml cannot be read"),
        (["data", "aime2025"], "did you mean 'aime25'"),
    ],
)
def test_a_mistake_exits_2_with_the_fix(cli, arguments, message):
    code, out, err = cli(*arguments)
    assert (code, out, message in err) == (2, "", True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rollout = 4", "did you mean 'rollouts'"),
        ("[eval]\nsample = 4", "'eval.samples'"),
        ('response_prefix = "\\boxed{"', "single quotes"),
        ("steps = ", "line 4"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, line, message):
    (tmp_path / "r.toml").write_text(f'model = "m"\ndata = "d"\nout = "o"\n{line}\n')
    with pytest.raises(ValueError, match=f"r.toml.*{message}"):
        TrainConfig.load(tmp_path / "r.toml")


def test_flags_override_a_recipe_key_by_key(tmp_path):
    text = '\ufeffmodel = "m"\r\ndata = "d"\r\nout = "o"\r\nlr = 1\r\n[eval]\r\ndata = "a"\r\ntemperature = 0.1\r\n'
    (tmp_path / "r.toml").write_text(text)
    config = TrainConfig.load(tmp_path / "r.toml", lr="2", eval_samples="3")
    assert (config.lr, config.temperature, config.eval.data, config.eval.temperature, config.eval.samples) == (
        2,
        1,
        ("a",),
        0.1,
        3,
    )


def test_data_shows_what_will_be_trained_on_as_plain_text(cli, tmp_path, tiny_model):
    path = write_lines(
        tmp_path / "a.jsonl", [{"Question": "[red]\x1b[2J?", "answer": "a #### 4"}, {"Question": "b", "answer": ""}]
    )
    out = cli("data", path, "--model", tiny_model).out
    assert all(part in out for part in ("Question", "1 row with no gold (line 2)", "[red]\\x1b[2J?\nPlease reason"))
    assert json.loads(cli("data", path, "--json").out) == {"problem_id": 0, "problem": "[red]\x1b[2J?", "gold": "4"}


@pytest.mark.parametrize(
    "variant", [{}, {"model": "Qwen/Qwen3-4B-Base", "rule": "grpo"}, {"rule": "maxrl"}, {"window": 1}, {"window": 50}]
)
def test_the_training_recipe_is_the_papers(variant):
    paper = {
        "model": "Qwen/Qwen3-1.7B-Base", "rule": "curverl", "window": 10, "prompts": 256, "rollouts": 8, "steps": 1000,
        "lr": 1e-6, "lr_decay": "none", "warmup_steps": 0, "weight_decay": 0.01, "grad_clip": 0.3, "kl": 0,
        "entropy_bonus": 0, "max_prompt_tokens": 1024, "max_new_tokens": 4096, "truncated": "grade", "temperature": 1,
        "top_p": 1, "grader": "math-verify", "loss_norm": "tokens",
    } | variant  # fmt: skip
    config = TrainConfig.load(ROOT / "recipes/paper.toml", out="o", **variant)
    assert config.model_dump(include=set(paper)) == paper
    assert HUB[config.data] == ("POLARIS-Project/Polaris-Dataset-53K", "train")


def test_the_evaluation_recipe_is_the_papers():
    config = EvalConfig.load(ROOT / "recipes/paper-eval.toml", model="m", out="o")
    assert set(config.data) == HUB.keys() - {"polaris"}
    assert (len(config.data), config.temperature, config.top_p, config.max_new_tokens, 64 in config.k) == (
        8,
        0.6,
        0.95,
        4096,
        True,
    )


@pytest.mark.parametrize("page", ["method.md", "rules.md"])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    "flag", ["--lora-rank", "--window", "--warmup-steps", "--curriculum-steps", "--steps", "--top-k", "--seeds", "--lr"]
)
def test_an_absurd_number_is_refused_by_its_flag(cli, flag):
    code, _, err = cli("compare", "--model=m", "--data=d", "--out=o", "--eval-data=e", flag, 10**40)
    assert (code, flag in err) == (2, True)


def test_a_flag_given_twice_drops_nothing_silently(cli):
    assert "'b' is used and not 'a'" in cli("score", "s.jsonl", "--grader", "a", "--grader", "b").err
    assert "'3' is used and not '2'" in cli("weights", "r", "--rule-options", "k=2", "--rule-options", "k=3").err
    assert "is used" not in cli("score", "s.jsonl", "--grader", "a", "--grader", "a").err
    assert "--data takes one source" in cli("train", "--data", "a.jsonl", "--data", "b.jsonl").err


def test_control_characters_never_reach_a_progress_bar(monkeypatch, caplog):
    screen = Console(file=io.StringIO(), force_terminal=True, color_system=None)
    monkeypatch.setattr(progress, "console", screen)
    with caplog.at_level(logging.INFO), progress.progress("a\x1b[31m", 1) as advance:
        advance("")
    assert "a\\x1b[31m" in screen.file.getvalue()
