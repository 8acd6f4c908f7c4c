"""A chat completion, read as the text that the local engine would have given."""

from pydantic import BaseModel, Field

from curverl.errors import UserError
from curverl.grading.boxes import CLOSE_THOUGHT, OPEN_THOUGHT
from curverl.rollouts.endpoint.access import hidden
from curverl.rollouts.engine import Rollout, SamplingParams, stop_end

_CUT_OFF = ("length", "model_length", "max_tokens")


class Part(BaseModel):
    text: str = ""


class Message(BaseModel):
    content: str | list[Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None  # llama.cpp's name
    reasoning: str | None = None  # vLLM's

    @property
    def answer(self) -> str:
        parts = self.content
        return ("".join(part.text for part in parts) if isinstance(parts, list) else parts) or self.refusal or ""


class Choice(BaseModel):
    message: Message
    finish_reason: str | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
    model: str | None = None

    @property
    def tokens(self) -> int | None:
        return self.usage.completion_tokens if self.usage else None

    @property
    def is_aborted(self) -> bool:
        """The server gave the request up, so its text is no sample of the model."""
        return self.choices[0].finish_reason in ("abort", "error")

    def rollout(self, request: int, index: int, params: SamplingParams, repeated: str = "") -> Rollout:
        """Reasoning goes back between its tags, a `repeated` prefix is taken off, and the first stop text ends it."""
        message, reason = self.choices[0].message, self.choices[0].finish_reason
        text, is_spent = message.answer, (self.tokens or 0) >= params.max_new_tokens
        truncated = reason in _CUT_OFF or (is_spent and not (reason and text))
        if thought := message.reasoning_content or message.reasoning:
            text = OPEN_THOUGHT + thought + (CLOSE_THOUGHT + text if text or not truncated else "")
        if not text.startswith(repeated):
            raise UserError("the endpoint's reply does not start with --response-prefix as given; leave that flag out")
        text = text.removeprefix(repeated)
        text = hidden(text.encode(errors="replace").decode(), is_completion=True)  # Half a surrogate pair is no text.
        if (end := stop_end(text, params.stop)) is not None:
            text, truncated = text[:end], False
        return Rollout(request, index, text=text, truncated=truncated, unseen_tokens=self.tokens or 0)

    def doubts(self, params: SamplingParams) -> list[str]:
        """Where this reply shows that the server does not sample as the local engine would."""
        reason, text, limit = self.choices[0].finish_reason, self.choices[0].message.answer, params.max_new_tokens
        signs = {
            "counts no tokens, so `tokens` is 0 in the samples": self.tokens is None,
            "writes more than --max-new-tokens, and all of it is graded": (self.tokens or 0) > limit + 1,
            "cuts replies short of --max-new-tokens, and they count as truncated; it may need a longer context": (
                reason in _CUT_OFF and 0 < (self.tokens or 0) < limit - 1
            ),
            "filters replies, which are graded as it leaves them": reason == "content_filter",
            "opens a thought in its template and does not mark it, so an answer in an unfinished thought counts; "
            "serve the model with a reasoning parser": CLOSE_THOUGHT in text and OPEN_THOUGHT not in text,
        }
        return [doubt for doubt, is_seen in signs.items() if is_seen]
