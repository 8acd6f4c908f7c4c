import pytest

from benchmarks import tiny
from curverl.problems.config import INSTRUCTION, PromptSettings
from curverl.problems.dataset import Dataset, Problem
from curverl.problems.prompts import fit_prompts, render

CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Q"}]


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
    assert render(problem, PromptSettings(response_prefix="So"), tiny.tokenizer(chat_template=template)) == expected


def fit(*limits):
    problems = Dataset("d", None, [Problem(n, "x" * n, "1") for n in (9, 29, 69)], {})
    prompts, new_tokens = fit_prompts(problems, PromptSettings(instruction=""), tiny.tokenizer(), *limits)
    return [len(prompt.tokens) for prompt in prompts], new_tokens


def test_long_prompts_are_dropped_and_counted(caplog):
    assert fit(None, 30, 5) == ([10, 30], 5)
    assert "dropped 1 of 3" in caplog.text


def test_prompt_and_response_stay_within_the_context():
    assert fit(100, 1024, 80) == ([10], 80)
    assert fit(100, 1024, None) == ([10, 30, 70], 30)
    with pytest.raises(ValueError, match="--max-new-tokens 100"):
        fit(100, 1024, 100)
