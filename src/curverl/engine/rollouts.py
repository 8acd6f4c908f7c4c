"""What goes into a sampler and what comes out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: object) -> "Decoding":
        return cls(*(getattr(settings, own.name) for own in fields(cls)))


@dataclass(frozen=True)
class Request:
    """Rollouts of one prompt. Rollout `i` takes all its randomness from `(*key, i)`."""

    prompt: Sequence[int]
    key: tuple[int, ...]
    rollouts: Sequence[int]


@dataclass
class Rollout:
    request: int
    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy_sum: float = 0.0
    text: str = ""
    truncated: bool = False


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[Rollout]:
        """Yield each rollout as it ends. `Rollout.request` is a position in `requests`."""
        ...


@dataclass(frozen=True)
class Endings:
    """Decides where a rollout ends, and what its text is."""

    tokenizer: Any
    end_tokens: frozenset[int]
    model_stop: tuple[str, ...] = ()

    def close(self, rollout: Rollout, prompt: Sequence[int], decoding: Decoding) -> bool:
        """If the newest token ends the rollout, fill in its text and return True."""
        tokens = rollout.tokens
        if tokens[-1] in self.end_tokens:
            rollout.text = self._continuation(prompt, tokens[:-1])
            return True
        if stops := decoding.stop + self.model_stop:
            # A token holds at least one byte, so a new stop string lies within this many tokens.
            tail = self._decode(tokens[-max(len(stop.encode()) for stop in stops) - 1 :])
            if any(stop in tail or stop.strip() == tail.strip() for stop in stops):
                text = self._continuation(prompt, tokens)
                if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
                    rollout.text = text[: min(ends)]
                    return True
        if len(tokens) >= decoding.max_new_tokens:
            rollout.text, rollout.truncated = self._continuation(prompt, tokens), True
            return True
        return False

    def _continuation(self, prompt: Sequence[int], tokens: list[int]) -> str:
        # Some tokenizers drop a leading space, so decode behind the prompt's last token.
        lead, whole = self._decode(prompt[-1:]), self._decode([prompt[-1], *tokens])
        return whole[len(lead) :] if whole.startswith(lead) else self._decode(tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
