"""From a problem to the tokens that a model reads."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from curverl.errors import UserError, describe, excerpt
from curverl.grading.boxes import OPEN_THOUGHT
from curverl.problems.chats import Chat, is_templated
from curverl.problems.config import INSTRUCTION, PromptSettings
from curverl.problems.dataset import Dataset, Problem

log = logging.getLogger(__name__)

USUAL_NEW_TOKENS = 4096
_BATCH = 1024
_MOST_CHARACTERS_A_TOKEN = 256  # Text past the limit even at this rate is not worth tokenizing.
_BOX = re.compile(r"\\fbox|\bboxed\b")
_OTHER_FORM = re.compile(r"(?<=[^\n#])####(?!#)|^#### *[\d<\[]|<answer>|\b(?:form|format|with)\b.{0,20}?Answer:", re.M)
_ASK = "--instruction 'Put your final answer within \\boxed{}.'"


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    tokens: list[int]
    opens_thought: bool = False  # The chat template began a thought, which the completion must close.


def _is_ready(problem: Problem) -> bool:
    return not problem.chat and is_templated(problem.text)


def _instruction(problem: Problem, settings: PromptSettings) -> str:
    """The line to add, if any. A chat is taken to be complete, so it gets only a line other than the default."""
    line, text = settings.instruction, problem.text
    is_asked = line in text or ("\\boxed" in line and "\\boxed" in text)
    return "" if is_asked or _is_ready(problem) or (problem.chat and line == INSTRUCTION) else line


def messages(problem: Problem, settings: PromptSettings) -> Chat:
    """The chat that is put to the model, with its instruction and system prompt."""
    chat = problem.chat or [{"role": "user", "content": problem.text}]
    if line := _instruction(problem, settings):
        chat = [*chat[:-1], chat[-1] | {"content": f"{problem.text}\n{line}"}]
    if settings.system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": settings.system_prompt}, *chat]
    return chat


def render(problem: Problem, settings: PromptSettings, tokenizer: Any = None) -> str:
    """The text that the model goes on from."""
    if _is_ready(problem):
        return problem.text + settings.response_prefix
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
    """Warn of prompts that do not ask for what `grader` looks for, or are not put as their file may mean them."""

    def warn(problems: list[Problem], fault: str) -> None:
        if problems:
            log.warning(
                "%s: %d of %d prompts (the first is problem %d) %s",
                dataset.source, len(problems), len(dataset.problems), problems[0].id, fault,
            )  # fmt: skip

    warn(
        [problem for problem in dataset.problems if _is_ready(problem)],
        "are already in a chat template, so they are used as they stand, without --instruction or --system-prompt",
    )
    prefix = settings.response_prefix.strip()
    if cut := [problem for problem in dataset.problems if not prefix.startswith(problem.prefill.strip())]:
        warn(
            cut,
            f"end with an assistant turn, which is dropped. To start each response with {excerpt(cut[0].prefill)}, "
            "give it as --response-prefix",
        )
    if grader == "math" and not _BOX.search(prefix):
        forms = [(problem, _form_asked(problem, settings)) for problem in dataset.problems]
        needs = f"the math grader gives 0 without \\boxed{{}}. Give {_ASK}, or another --grader"
        warn([problem for problem, form in forms if form == "none"], f"do not ask for a box, and {needs}")
        warn([problem for problem, form in forms if form == "other"], f"ask for another form of answer, but {needs}")


def _form_asked(problem: Problem, settings: PromptSettings) -> Literal["box", "other", "none"]:
    """The default instruction does not outweigh a form that the problem itself asks for."""
    line = _instruction(problem, settings)
    text = problem.text if _is_ready(problem) else "\n".join(turn["content"] for turn in messages(problem, settings))
    own = text.removesuffix(line) if line == INSTRUCTION else text
    if _BOX.search(own) or (line != INSTRUCTION and re.search(r"\bbox\b", line, re.IGNORECASE)):
        return "box"
    return "other" if _OTHER_FORM.search(own) else "box" if line == INSTRUCTION else "none"


def _warn_of_second_template(dataset: Dataset, tokenizer: Any) -> None:
    """For a template that `is_templated` does not know: such text ends as the model's own prompts do."""
    with suppress(UserError):
        ending = render(Problem(0, "\0", ""), PromptSettings(instruction=""), tokenizer).partition("\0")[2].strip()
        if ending and (count := sum(p.text.endswith(ending) and not _is_ready(p) for p in dataset.problems)):
            log.warning(
                "%s: %d prompts seem to be in the model's chat template already, which is applied to them again; "
                "give the bare problems, or chats",
                dataset.source, count,
            )  # fmt: skip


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
    _warn_of_second_template(dataset, tokenizer)
    problems = [problem for problem in dataset.problems if len(problem.text) <= limit * _MOST_CHARACTERS_A_TOKEN]
    prompts = []
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        texts = [render(problem, settings, tokenizer) for problem in batch]
        prompts += [
            Prompt(problem, ids, text.removesuffix(settings.response_prefix).rstrip().endswith(OPEN_THOUGHT))
            for problem, text, ids in zip(batch, texts, _encode(texts, tokenizer), strict=True)
            if 0 < len(ids) <= limit
        ]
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
