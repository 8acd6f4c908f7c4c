"""The replay store: each prompt's latest success, for when a later group has none."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from curverl.grading.grader import Verdict
from curverl.rollouts.engine import Rollout
from curverl.rollouts.graded import Graded
from curverl.rollouts.groups import Group

FILE = "replay.safetensors"
MOST_TOKENS = 50_000_000


class ReplayStore:
    """Prompts are known by their place in the training set. Past `most_tokens`, the oldest successes are dropped."""

    def __init__(self, most_tokens: int = MOST_TOKENS) -> None:
        self._most_tokens, self._tokens = most_tokens, 0
        self._successes: dict[int, tuple[NDArray[np.int32], float]] = {}  # tokens and shaping, oldest first

    def __len__(self) -> int:
        return len(self._successes)

    def __contains__(self, prompt: int) -> bool:
        return prompt in self._successes

    def recall(self, prompt: int) -> Graded | None:
        """It has no log-probabilities, since no engine drew it from this policy."""
        if prompt not in self._successes:
            return None
        tokens, shaping = self._successes[prompt]
        return Graded(Rollout(-1, -1, tokens.tolist()), "", Verdict(1.0, shaping_sum=shaping))

    def remember(self, prompts: Iterable[int], groups: Sequence[Group]) -> None:
        for prompt, group in zip(prompts, groups, strict=True):
            fresh = group.fresh
            if right := [member for member, reward in zip(fresh.members, fresh.rewards, strict=True) if reward == 1]:
                self.keep(int(prompt), right[-1].rollout.tokens, right[-1].verdict.shaping_sum)

    def keep(self, prompt: int, tokens: Sequence[int] | NDArray[np.int32], shaping: float) -> None:
        if prompt in self._successes:
            self._drop(prompt)
        self._successes[prompt] = np.array(tokens, np.int32), shaping
        self._tokens += len(tokens)
        while self._tokens > self._most_tokens:
            self._drop(next(iter(self._successes)))

    def _drop(self, prompt: int) -> None:
        self._tokens -= len(self._successes.pop(prompt)[0])

    def save(self, folder: Path) -> None:
        tokens = [own for own, _ in self._successes.values()]
        arrays = {
            "prompts": np.array(list(self._successes), np.int64),
            "lengths": np.array([len(own) for own in tokens], np.int64),
            "shaping": np.array([shaping for _, shaping in self._successes.values()], np.float64),
            "tokens": np.concatenate([np.empty(0, np.int32), *tokens]),
        }
        save_file(arrays, folder / FILE)

    def load(self, folder: Path) -> None:
        arrays = load_file(folder / FILE)
        tokens = np.split(arrays["tokens"], arrays["lengths"].cumsum())[:-1]
        for prompt, own, shaping in zip(arrays["prompts"].tolist(), tokens, arrays["shaping"].tolist(), strict=True):
            self.keep(prompt, own, shaping)
