import pytest

from curverl.grading.formats import INSTRUCTION
from curverl.grading.registry import shared_grader
from curverl.tasks.dataset import Dataset, Problem
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.settings import TaskSettings
from curverl.tasks.tokenizing import fit_prompts
from tests.support import tiny

CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Q"}]


def task_of(problems, **settings):
    return DatasetTask(Dataset("d", None, problems, {}), TaskSettings(**settings), shared_grader())


@pytest.mark.parametrize(
    ("problem", "template", "expected"),
    [
        (Problem(0, "Q {x}", "1"), tiny.CHAT, f"u:Q {{x}}\n{INSTRUCTION}<turn>a:So"),
        (Problem(0, "Q", "1"), None, f"Q\n{INSTRUCTION}\nSo"),
        (Problem(0, r"Q, in \boxed{}", "1"), tiny.CHAT, r"u:Q, in \boxed{}<turn>a:So"),
        (Problem(0, "Q", "1", CHAT), tiny.CHAT, "s:Hi<turn>u:Q<turn>a:So"),
    ],
)
def test_a_prompt_is_wrapped_and_asked_once(problem, template, expected):
    assert (
        "".join(task_of([problem], response_prefix="So").ask(problem, tiny.tokenizer(chat_template=template))[:2])
        == expected
    )


def fit(*limits):
    problems = [Problem(n, "x" * n, "1") for n in (9, 29, 69)]
    prompts, new_tokens = fit_prompts(task_of(problems, instruction=""), tiny.tokenizer(), *limits)
    return [len(prompt.tokens) for prompt in prompts], new_tokens


def test_long_prompts_are_dropped_and_counted(caplog):
    assert fit(None, 30, 5) == ([10, 30], 5)
    assert "dropped 1 of 3" in caplog.text


def test_prompt_and_response_stay_within_the_context():
    assert fit(100, 1024, 80) == ([10], 80)
    assert fit(100, 1024, None) == ([10, 30, 70], 30)
    with pytest.raises(ValueError, match="--max-new-tokens 100"):
        fit(100, 1024, 100)
