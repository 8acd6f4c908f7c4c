"""Where a rollout ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from curverl.models.end_tokens import end_tokens, stop_strings
from curverl.models.network import Network
from curverl.rollouts.engine import Rollout, SamplingParams, stop_end


@dataclass(frozen=True)
class StopCriteria:
    """Decides where a rollout ends, and what its text is."""

    tokenizer: PreTrainedTokenizerBase
    end_tokens: frozenset[int]
    model_stop: tuple[str, ...] = ()
    _closers: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, network: Network) -> "StopCriteria":
        return cls(network.tokenizer, end_tokens(network.model, network.tokenizer), stop_strings(network.model))

    def close(self, rollout: Rollout, prompt: Sequence[int], params: SamplingParams) -> bool:
        """If the newest token ends the rollout, fill in its text and return True."""
        tokens = rollout.tokens
        if tokens[-1] in self.end_tokens:
            rollout.text = self._continuation(prompt, tokens[:-1])
            return True
        if stops := params.stop + self.model_stop:
            tail = self._decode(tokens[-self.tail_tokens(params) :])
            if any(stop in tail or stop.strip() == tail.strip() for stop in stops):
                text = self._continuation(prompt, tokens)
                if (end := stop_end(text, stops)) is not None:
                    rollout.text = text[:end]
                    return True
        if len(tokens) >= params.max_new_tokens:
            rollout.text, rollout.truncated = self._continuation(prompt, tokens), True
            return True
        return False

    def tail_tokens(self, params: SamplingParams) -> int:
        """A token holds at least one byte, so a new stop string lies within this many tokens."""
        return max((len(stop.encode()) + 1 for stop in params.stop + self.model_stop), default=0)

    def closers(self, tokens: np.ndarray, params: SamplingParams, vocabulary: int) -> np.ndarray:
        """Which of `tokens` can hold the end of a stop string. `close` finds one only with such a token in the tail."""
        if not (stops := params.stop + self.model_stop):
            return np.zeros(tokens.shape, bool)
        if stops not in self._closers:
            self._closers[stops] = np.full(vocabulary, -1, np.int8)
        known = self._closers[stops]
        # Part of a character decodes as U+FFFD.
        ends = {stop[-1:] for stop in stops} | {"\ufffd" for stop in stops if not stop[-1:].isascii()}
        for token in set(tokens[known[tokens] < 0].tolist()):
            text = self._decode([token]) + self._decode([token, token])  # The first token may lose a leading space.
            known[token] = any(end in text for end in ends)
        closing: np.ndarray = known[tokens] > 0
        return closing

    def _continuation(self, prompt: Sequence[int], tokens: list[int]) -> str:
        # Some tokenizers drop a leading space, so decode behind the prompt's last token.
        lead, whole = self._decode(prompt[-1:]), self._decode([prompt[-1], *tokens])
        return whole[len(lead) :] if whole.startswith(lead) else self._decode(tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
