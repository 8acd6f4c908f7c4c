"""From a problem to the tokens that a model reads."""

import logging
from dataclasses import dataclass
from typing import Any

from curverl.errors import UserError, describe
from curverl.problems.columns import Chat
from curverl.problems.config import PromptSettings
from curverl.problems.dataset import Dataset, Problem

log = logging.getLogger(__name__)

USUAL_NEW_TOKENS = 4096
_BATCH = 1024
_MOST_CHARACTERS_A_TOKEN = 256  # Text past the limit even at this rate is not worth tokenizing.


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    tokens: list[int]


def messages(problem: Problem, settings: PromptSettings) -> Chat:
    asked = not settings.instruction or "\\boxed" in problem.text or settings.instruction in problem.text
    chat = problem.chat or [
        {"role": "user", "content": problem.text if asked else f"{problem.text}\n{settings.instruction}"}
    ]
    if settings.system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": settings.system_prompt}, *chat]
    return chat


def render(problem: Problem, settings: PromptSettings, tokenizer: Any = None) -> str:
    chat = messages(problem, settings)
    if not getattr(tokenizer, "chat_template", None):
        return "".join(message["content"] + "\n" for message in chat) + settings.response_prefix
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **settings.chat_options)
    except Exception as error:
        raise UserError(
            f"the model's chat template refuses problem {problem.id} ({describe(error)}); check its roles"
        ) from None
    return str(text) + settings.response_prefix


def warn_of_format(dataset: Dataset, settings: PromptSettings, grader: str) -> None:
    """Warn of prompts that do not ask for what `grader` looks for."""
    if grader != "math" or "\\boxed" in settings.response_prefix:
        return
    if count := sum("\\boxed" not in render(problem, settings) for problem in dataset.problems):
        log.warning("%s: %d prompts do not ask for the \\boxed{} that the math grader needs", dataset.source, count)


def _encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    # A chat template writes its own special tokens. Plain text gets the tokenizer's, but not a closing one.
    plain = not tokenizer.chat_template
    encoded: list[list[int]] = tokenizer(texts, add_special_tokens=plain, verbose=False)["input_ids"]
    return [ids[:-1] if plain and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids for ids in encoded]


def fit_prompts(
    dataset: Dataset,
    settings: PromptSettings,
    tokenizer: Any,
    context: int | None,
    max_prompt_tokens: int | None,
    max_new_tokens: int | None,
) -> tuple[list[Prompt], int]:
    """The prompts that fit, and the length of a response, which if not given is what the context leaves."""
    context = context or 1 << 24
    room = context - (max_new_tokens or min(USUAL_NEW_TOKENS, context // 4))
    limit = min(room, max_prompt_tokens or room)
    cause = "--max-prompt-tokens" if limit < room else f"the model's context of {context} tokens less the response"
    fix = "raise --max-prompt-tokens" if limit < room else "lower --max-new-tokens"
    if room < 1:
        raise UserError(
            f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{context} tokens; lower it"
        )
    problems = [problem for problem in dataset.problems if len(problem.text) <= limit * _MOST_CHARACTERS_A_TOKEN]
    prompts = []
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        encoded = _encode([render(problem, settings, tokenizer) for problem in batch], tokenizer)
        prompts += [Prompt(problem, ids) for problem, ids in zip(batch, encoded, strict=True) if 0 < len(ids) <= limit]
    if not prompts:
        raise UserError(f"{dataset.source}: every prompt is longer than {limit} tokens ({cause}); {fix}")
    if dropped := len(dataset.problems) - len(prompts):
        log.warning(
            "%s: dropped %d of %d prompts, longer than %d tokens (%s); %s to keep them",
            dataset.source, dropped, len(dataset.problems), limit, cause, fix,
        )  # fmt: skip
    new_tokens = max_new_tokens or min(USUAL_NEW_TOKENS, context - max(len(prompt.tokens) for prompt in prompts))
    if not max_new_tokens and new_tokens < USUAL_NEW_TOKENS:
        log.info("Responses stop at %d tokens, where the model's context ends", new_tokens)
    return prompts, new_tokens
