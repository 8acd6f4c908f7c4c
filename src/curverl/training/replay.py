"""The replay store: each prompt's latest successes, for when a later group has none."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from curverl.grading.grader import Verdict
from curverl.rollouts.engine import Rollout
from curverl.rollouts.graded import Graded
from curverl.rollouts.groups import Group

FILE = "replay.safetensors"
MOST_TOKENS = 50_000_000


class Success(NamedTuple):
    tokens: NDArray[np.int32]
    shaping: float

    def graded(self) -> Graded:
        """It has no log-probabilities, since no engine drew it from this policy."""
        return Graded(Rollout(-1, -1, self.tokens.tolist()), "", Verdict(1.0, shaping_sum=self.shaping))


class ReplayStore:
    """Prompts are known by their place in the training set. Past `most_tokens`, those solved longest ago go."""

    def __init__(self, per_prompt: int = 1, most_tokens: int = MOST_TOKENS) -> None:
        self._per_prompt, self._most_tokens, self._tokens = per_prompt, most_tokens, 0
        self._successes: dict[int, list[Success]] = {}  # The last of a list is the next to be replayed.

    def __len__(self) -> int:
        return len(self._successes)

    def __contains__(self, prompt: int) -> bool:
        return prompt in self._successes

    def recall(self, prompt: int) -> Graded | None:
        return self._successes[prompt][-1].graded() if prompt in self._successes else None

    def draw(self, count: int, random: np.random.Generator) -> list[tuple[int, Graded]]:
        """Up to `count` distinct prompts, each with one of its successes."""
        drawn = random.choice(list(self._successes), min(count, len(self)), replace=False).tolist()
        return [(prompt, (own := self._successes[prompt])[random.integers(len(own))].graded()) for prompt in drawn]

    def remember(self, prompts: Iterable[int], groups: Sequence[Group]) -> None:
        for prompt, group in zip(map(int, prompts), groups, strict=True):
            fresh = group.fresh
            if right := [member for member, reward in zip(fresh.members, fresh.rewards, strict=True) if reward == 1]:
                self.keep(prompt, right[-1].rollout.tokens, right[-1].verdict.shaping_sum)
            elif group.displaced and (own := self._successes.get(prompt)):
                own.insert(0, own.pop())

    def keep(self, prompt: int, tokens: Sequence[int] | NDArray[np.int32], shaping: float) -> None:
        others = [own for own in self._drop(prompt) if not np.array_equal(own.tokens, tokens)]
        self._successes[prompt] = [*others, Success(np.array(tokens, np.int32), shaping)][-self._per_prompt :]
        self._tokens += sum(len(own.tokens) for own in self._successes[prompt])
        while self._tokens > self._most_tokens:
            self._drop(next(iter(self._successes)))

    def _drop(self, prompt: int) -> list[Success]:
        dropped = self._successes.pop(prompt, [])
        self._tokens -= sum(len(own.tokens) for own in dropped)
        return dropped

    def save(self, folder: Path) -> None:
        rows = [(prompt, success) for prompt, own in self._successes.items() for success in own]
        arrays = {
            "prompts": np.array([prompt for prompt, _ in rows], np.int64),
            "lengths": np.array([len(own.tokens) for _, own in rows], np.int64),
            "shaping": np.array([own.shaping for _, own in rows], np.float64),
            "tokens": np.concatenate([np.empty(0, np.int32), *(own.tokens for _, own in rows)]),
        }
        save_file(arrays, folder / FILE)

    def load(self, folder: Path) -> None:
        arrays = load_file(folder / FILE)
        tokens = np.split(arrays["tokens"], arrays["lengths"].cumsum())[:-1]
        for prompt, own, shaping in zip(arrays["prompts"].tolist(), tokens, arrays["shaping"].tolist(), strict=True):
            self.keep(prompt, own, shaping)
