"""Python objects in place of files."""

import asyncio
import copy

import datasets
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import curverl
from tests.helpers import metrics, read_lines, same_weights, untimed

pytestmark = pytest.mark.usefixtures("no_report")

ROWS = [{"problem": f"{n}?", "level": n} for n in range(6)]


def low(completion):
    return completion[:1] in ("0", "1", "2", "3")


@pytest.fixture
def objects(recipe):
    return {key: value for key, value in recipe.items() if key != "limit"} | {"data": ROWS, "grader": low}


def test_objects_train_resume_and_evaluate_as_files_do(objects, tmp_path, caplog):
    model, tokenizer = (kind.from_pretrained(objects["model"]) for kind in (AutoModelForCausalLM, AutoTokenizer))
    before, config, seen, levels = copy.deepcopy(model.state_dict()), model.config.to_dict(), [], set()
    shared = {"rule": curverl.Rule.from_weight(lambda p: 1 / p), "lora_rank": 2, "eval": {"data": ROWS, "samples": 2}}
    whole = curverl.train(objects, out=tmp_path / "whole", **shared)
    for steps in 2, 4:
        run = curverl.train(
            objects, model=model, tokenizer=tokenizer, data=datasets.Dataset.from_list(ROWS), steps=steps,
            grader=lambda completion, row: levels.add(row["level"]) or low(completion), on_step=seen.append, **shared,
        )  # fmt: skip
    assert same_weights(whole, run)
    assert (untimed(whole), seen, levels) == (untimed(run), metrics(run), set(range(6)))
    assert "has changed" not in caplog.text
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.config.to_dict() == config

    asked = {"data": ROWS, "grader": low, "samples": 2, "max_new_tokens": 4, "instruction": "", "precision": "fp32"}
    scores = curverl.evaluate(asked, model=model, out=tmp_path / "e")
    assert scores == curverl.evaluate(asked, model=objects["model"], out=tmp_path / "f")
    assert curverl.evaluate(asked, model=model, out=tmp_path / "e") == scores
    model.lm_head.weight.data += 1
    with pytest.raises(ValueError, match="started from another model"):
        curverl.train(objects, model=model, tokenizer=tokenizer)


def test_what_a_function_depends_on_never_leaves_a_stale_score(objects, tmp_path):
    state = {"reward": 0}
    asked = {"model": objects["model"], "data": ROWS, "max_new_tokens": 2, "grader": lambda completion: state["reward"]}
    for state["reward"] in 0, 1:
        assert curverl.evaluate(asked, out=tmp_path / "e")["pass@1"]["value"] == state["reward"]


def test_an_edited_function_is_said_and_a_lost_one_is_asked_for(objects, caplog):
    for steps, digit in (1, "3"), (2, "4"):
        run = curverl.train(objects, steps=steps, grader=lambda completion, *, most=digit: completion < most)
    assert "python:<lambda> has changed" in caplog.text
    with pytest.raises(ValueError, match="was a Python object"):
        curverl.train(run / "config.toml")


def test_shaping_alone_is_learnt_and_leaves_the_reward_and_the_window_alone(objects):
    run = curverl.train(objects, grader=lambda completion: 0, shaping={"tidy": (low, 0.1), "format": 0.2}, steps=12)
    rows = metrics(run)
    assert rows[0]["shaping/tidy"] < 0.45 < 0.7 < np.mean([row["shaping/tidy"] for row in rows[-3:]])
    assert {(row["reward"], row["useful_groups"], row["shaping/format"]) for row in rows} == {(0, 0, 0)}
    assert read_lines(run / "completions.jsonl")[0]["shaping"].keys() == {"tidy", "format"}
    with pytest.raises(ValueError, match="--shaping was"):
        curverl.train(objects, grader=lambda completion: 0, shaping={"tidy": (low, 0.3), "format": 0.2}, steps=13)


def test_a_callback_that_raises_ends_the_run_and_loses_no_step(objects):
    async def reward(completions, **_):
        return [float(low(text)) for text in completions]

    async def in_a_notebook():
        curverl.train(objects, grader=reward, on_step=lambda row: 1 / (row["step"] - 2))

    with pytest.raises(ZeroDivisionError):
        asyncio.run(in_a_notebook())
    assert [row["step"] for row in metrics(objects["out"])] == [1, 2]
    seen = []
    curverl.train(objects, grader=reward, on_step=lambda row: seen.append(row["step"]))
    assert seen == [3, 4]
