"""A request's fields. Servers differ in which they take, and say so only by refusing."""

import re
from dataclasses import dataclass, replace

from curverl.jsonl import Row
from curverl.rollouts.engine import SamplingParams
from curverl.tasks.task import Conversation

# llama.cpp's own order cuts the tail before it applies the temperature. This is the local engine's.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p"]
# These values change nothing. They are sent only to override a server's defaults.
_NEUTRAL: Row = {
    "temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0,
    "top_k": 0, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1, "samplers": _SAMPLERS,
}  # fmt: skip
_EXTENSIONS = {"top_k", "min_p", "repetition_penalty", "repeat_penalty", "repeat_last_n", "samplers"}
_FIXES = {
    "temperature": "give --temperature 1",
    "top_p": "give --top-p 1",
    "top_k": "leave out --top-k",
    "repetition_penalty": "leave out --repetition-penalty",
    "chat_template_kwargs": "leave out --chat-options",
    "continue_final_message": "leave out --response-prefix",
}
_TOO_LONG = re.compile(r"context[ _](?:size|length|window)|max_model_len|input_tokens|too (?:long|large)", re.I)


@dataclass(frozen=True)
class Dialect:
    model: str
    limit: str = "max_tokens"
    every_token: int = 0  # the `top_k` that cuts nothing
    left_out: frozenset[str] = frozenset()

    def body(self, conversation: Conversation, params: SamplingParams, seed: int) -> Row:
        """A request for one sample. It names no stop text, which a server would cut from the reply."""
        penalty = params.repetition_penalty
        fields = _NEUTRAL | {
            "temperature": params.temperature, "top_p": params.top_p, "top_k": params.top_k or self.every_token,
            "repetition_penalty": penalty, "repeat_penalty": penalty, "seed": seed, self.limit: params.max_new_tokens,
        }  # fmt: skip
        if penalty != 1:
            fields["repeat_last_n"] = -1  # the whole context, where llama.cpp would look at 64 tokens
        if conversation.options:
            fields["chat_template_kwargs"] = conversation.options
        kept = {name: value for name, value in fields.items() if name not in self.left_out}
        chat = conversation.messages
        if conversation.response_prefix:
            chat = [*chat, {"role": "assistant", "content": conversation.response_prefix}]
            kept |= {"continue_final_message": True, "add_generation_prompt": False}
        return {"model": self.model, "messages": chat} | kept

    def adapted(self, body: Row, refusal: str) -> "Dialect | None":
        """The dialect to try after this refusal of `body`, or None if no other would sample as asked."""
        if _TOO_LONG.search(refusal):
            return None
        named = _named(body, refusal)
        if "max_tokens" in named and "max_completion_tokens" in refusal:
            return replace(self, limit="max_completion_tokens")
        if "top_k" in named and body["top_k"] == 0 and "-1" in refusal:
            return replace(self, every_token=-1)
        spare = {name for name in named or _EXTENSIONS & body.keys() if _is_spare(name, body[name])}
        return replace(self, left_out=self.left_out | spare) if spare else None


def fix_for(body: Row, refusal: str) -> str:
    """What the user can do about a refusal, if that is known."""
    if _TOO_LONG.search(refusal):
        return "lower --max-new-tokens, serve a longer context, or remove that problem"
    return " and ".join(fix for name, fix in _FIXES.items() if name in _named(body, refusal))


def unsure_flags(conversation: Conversation, params: SamplingParams) -> list[str]:
    """The flags in use that OpenAI's API lacks, which a server may therefore take and not apply."""
    uses = {
        "--top-k": params.top_k,
        "--repetition-penalty": params.repetition_penalty != 1,
        "--chat-options": conversation.options,
    }
    return [flag for flag, is_used in uses.items() if is_used]


def _named(body: Row, refusal: str) -> set[str]:
    return set(re.findall(r"\w+", refusal)) & body.keys() - {"model", "messages"}


def _is_spare(name: str, value: object) -> bool:
    """Whether the samples follow the same distribution without this field. `repeat_*` are llama.cpp's second names."""
    return name == "seed" or name.startswith("repeat_") or value == _NEUTRAL.get(name) or (name, value) == ("top_k", -1)
