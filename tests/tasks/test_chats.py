import json

import numpy as np
import pytest

from curverl.grading.formats import INSTRUCTION
from curverl.grading.registry import shared_grader
from curverl.tasks import dataset
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.prompts import messages, render, warn_of_format
from curverl.tasks.settings import ColumnSettings, PromptSettings, TaskSettings
from curverl.tasks.tokenizing import fit_prompts
from tests.helpers import shared, write_lines
from tests.support import tiny

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 5 + 4?\nSay."}]
TEMPLATED = "<|im_start|>user\nQ \\boxed{}<|im_end|>\n<|im_start|>assistant\n"


def chat(text, closing=None):
    return [{"role": "user", "content": text}] + [{"role": "assistant", "content": closing}] * bool(closing)


@pytest.fixture
def load(tmp_path):
    def loaded(*prompts):
        path = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": "9"} for prompt in prompts])
        return dataset.load(str(path), ColumnSettings())

    return loaded


def test_a_chat_is_the_same_however_it_is_stored(load):
    parts = [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "It's 5 + 4?\n", "image": None}, "Say."]}]
    forms = [CHAT, json.dumps(CHAT), json.dumps(CHAT, indent=1), str(CHAT), str(np.array(CHAT)), parts]
    assert [problem.chat for problem in load(*forms).problems] == [CHAT] * len(forms)


def test_a_chat_that_cannot_be_read_whole_is_skipped(load):
    loaded = load(chat([{"type": "image"}, {"type": "text", "text": "Q"}]), '[{"role": "user", "con]', "[1, 2] has?")
    assert [problem.text for problem in loaded.problems] == ["[1, 2] has?"]
    assert list(loaded.skipped.values()) == [["line 1"], ["line 2"]]


def test_input_is_the_problem_unless_an_instruction_stands_beside_it(cli, tmp_path):
    row = {"input": "5 + 4", "label": 9}
    assert '"problem": "5 + 4", "gold": "9"' in cli("data", write_lines(tmp_path / "a.jsonl", [row]), "--json").out
    refusal = cli("data", write_lines(tmp_path / "a.jsonl", [row | {"instruction": "Negate"}])).err
    assert "--prompt-template '{instruction} {input}'" in refusal


@pytest.mark.parametrize(
    ("prompt", "instruction", "put"),
    [
        (chat("Q"), INSTRUCTION, "Q"),
        (chat("Q"), "", "Q"),
        (chat("Q"), "In French.", "Q\nIn French."),
        (chat("Q. In French."), "In French.", "Q. In French."),
        (r"Q \boxed{}", "In French.", "Q \\boxed{}\nIn French."),
        (r"Q \boxed{}", r"Use \boxed{}.", r"Q \boxed{}"),
    ],
)
def test_an_instruction_of_the_users_own_is_added_once(load, prompt, instruction, put):
    (problem,), settings = load(prompt).problems, PromptSettings(instruction=instruction)
    assert messages(problem, settings) == messages(problem, settings) == chat(put)


@pytest.mark.parametrize("text", [TEMPLATED, "<s>[INST] Q [/INST] ", "<bos><start_of_turn>user\nQ<end_of_turn>\n"])
def test_templated_text_is_put_as_it_stands(load, text):
    settings = PromptSettings(response_prefix="So", system_prompt="Hi")
    assert render(load(text).problems[0], settings, tiny.tokenizer(chat_template=tiny.CHAT)) == text


@pytest.mark.parametrize(("text", "warns"), [("u:Q<turn>a:", True), ("Q", False)])
def test_text_in_a_template_that_only_the_model_knows_is_warned_of(load, caplog, text, warns):
    fit_prompts(
        DatasetTask(load(text), TaskSettings(), shared_grader()),
        tiny.tokenizer(chat_template=tiny.CHAT),
        None,
        None,
        4,
    )
    assert ("template already" in caplog.text) == warns


@pytest.mark.parametrize(
    ("prompt", "settings", "warning"),
    [
        ("Q", {}, None),
        ("#### Task\nQ\nAnswer:", {}, None),
        ("Q", {"instruction": ""}, "do not ask for a box"),
        ("Q", {"instruction": "", "response_prefix": r"It is \boxed{"}, None),
        (chat("A box has 9 pens. How many?"), {}, "do not ask for a box"),
        (chat("Q"), {"instruction": "Give it in a box."}, None),
        (chat("Q"), {"system_prompt": r"Use \boxed{}."}, None),
        (chat("Q. Put the number after ####"), {}, "another form"),
        (chat("Q. Finish with 'Answer: X'."), {}, "another form"),
        ("Q. Use <answer> tags.", {}, "another form"),
        (chat(r"Q. Write <answer>\boxed{}</answer>."), {}, None),
        (chat(r"Q \boxed{}", "Let me see."), {}, "'Let me see.', give it as --response-prefix"),
        (chat(r"Q \boxed{}", "<think>\n"), {"response_prefix": "<think>\n"}, None),
        (chat(r"Q \boxed{}", "5 + 4 = 9"), {}, None),
        (TEMPLATED, {}, "used as they stand"),
    ],
)
def test_prompts_that_would_not_do_what_was_meant_are_warned_of(load, caplog, prompt, settings, warning):
    warn_of_format(load(prompt), PromptSettings(**settings), "math")
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize("grader", ["math-verify", "g.py:r"])
def test_other_graders_need_no_box(load, caplog, grader):
    warn_of_format(load(chat("Q")), PromptSettings(), grader)
    assert not caplog.messages


def test_other_tools_layouts_need_no_flags():
    files = [file for file in shared("cases/files").iterdir() if "problem_id" not in file.read_text()]
    assert {dataset.load(str(file), ColumnSettings()).problems[0].gold for file in files} == {"12"}
