"""The running rollouts, oldest first. Their state is in arrays, so that a token costs no Python for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curverl.rollouts.engine import Rollout
from curverl.rollouts.local.cache import PagedCache
from curverl.rollouts.local.prefill import Stretch

# The columns. Those from TOKEN on go to the device; after PREFIX_LENGTH come the prefix's blocks, then the row's own.
HELD, HISTORY, PEAK, WATCHED, TOKEN, LENGTH, PREFIX_LENGTH, TABLES = range(8)


@dataclass
class Job:
    """A rollout that is running or waiting, with its random numbers once it has started."""

    rollout: Rollout
    stream: np.random.Generator


class Rows:
    """A row's columns are:

    HELD      its own blocks
    HISTORY   equal for rows of one prompt that had drawn the same tokens before the newest
    PEAK      the most rows that it was decoded with
    WATCHED   it is searched for stop strings up to this length
    TOKEN     its newest token, which is not in the cache yet
    LENGTH    the tokens that it has drawn
    """

    def __init__(self, cache: PagedCache, most: int, prefix_tokens: int, new_tokens: int) -> None:
        self.cache, self.new_tokens = cache, new_tokens
        self.prefix_width = max(self.blocks_for(prefix_tokens), 1)
        self.jobs: list[Job] = []
        self._own = TABLES + self.prefix_width
        self._state = np.zeros((most, self._own + self.blocks_for(new_tokens)), np.int64)
        # What was drawn lies in the same blocks as the keys and values that it was drawn from.
        self._tokens = np.empty((1 + cache.blocks, cache.block), np.int64)
        self._figures = np.empty((1 + cache.blocks, cache.block, 2), np.float32)

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, column: int) -> np.ndarray:
        return self._state[: len(self), column]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.cache.block)

    def wanted(self, tokens: int) -> np.ndarray:
        """The further blocks that each row needs to draw this many more tokens."""
        blocks = -(-np.minimum(self[LENGTH] + tokens, self.new_tokens) // self.cache.block)
        wanted: np.ndarray = np.maximum(blocks - self[HELD], 0)
        return wanted

    def grow(self, wanted: np.ndarray) -> None:
        for depth in range(int(wanted.max())):
            rows = np.flatnonzero(wanted > depth)
            self._state[rows, self._own + self[HELD][rows]] = self.cache.take(len(rows))
            self[HELD][rows] += 1

    def add(self, job: Job, prompt: Sequence[int], prefix: Stretch, history: int, tail_tokens: int) -> Stretch:
        """Returns what the cache must be filled with, for the tokens that the rollout already has."""
        *known, newest = prompt[-1], *job.rollout.tokens
        blocks, row = self.cache.take(self.blocks_for(len(known))), self._state[len(self)]
        watched = len(known) + tail_tokens if known else 0
        row[:TABLES], row[TABLES:] = (
            (len(blocks), history, job.rollout.peak_rows, watched, newest, len(known), len(prompt) - 1),
            0,
        )
        row[TABLES : TABLES + len(prefix.blocks)], row[self._own : self._own + len(blocks)] = prefix.blocks, blocks
        self.jobs.append(job)
        return Stretch(known, blocks, prefix)

    def keep(self, kept_R: np.ndarray) -> list[Job]:
        """The other rows give back their blocks, and are returned."""
        state = self._state[: len(self)]
        blocks = state[~kept_R, self._own :]
        self.cache.give_back(blocks[blocks > 0].tolist())
        gone = [self.jobs[row] for row in np.flatnonzero(~kept_R)]
        for job, peak in zip(gone, state[~kept_R, PEAK].tolist(), strict=True):
            job.rollout.peak_rows = peak
        self.jobs = [self.jobs[row] for row in np.flatnonzero(kept_R).tolist()]
        self._state[: len(self)] = state[kept_R]
        return gone

    def standing(self, rows: int) -> np.ndarray:
        """The columns for the device, padded to this many rows with ones that hold nothing."""
        standing = np.zeros((rows, self._state.shape[1] - TOKEN), np.int64)
        standing[: len(self)] = self._state[: len(self), TOKEN:]
        return standing

    def append(self, tokens_RT: np.ndarray, figures_RT2: np.ndarray) -> np.ndarray:
        """Take a burst's tokens and their (log-probability, entropy). Returns the length that each token makes."""
        length_RT: np.ndarray = self[LENGTH][:, None] + np.arange(1, tokens_RT.shape[1] + 1)
        counts = length_RT <= self.new_tokens
        block, place = np.divmod(length_RT[counts] - 1, self.cache.block)
        slots = self._state[counts.nonzero()[0], self._own + block], place
        self._tokens[slots], self._figures[slots] = tokens_RT[counts], figures_RT2[counts]
        self[TOKEN][:], self[LENGTH][:] = tokens_RT[:, -1], length_RT[:, -1]
        self[PEAK][:] = np.maximum(self[PEAK], len(self))
        return length_RT

    def rollout(self, row: int, length: int) -> Rollout:
        """The row's rollout, brought up to this length."""
        rollout = self.jobs[row].rollout
        block, place = np.divmod(np.arange(len(rollout.tokens), length), self.cache.block)
        slots = self._state[row, self._own + block], place
        logprobs, entropies = self._figures[slots].T.tolist()
        rollout.tokens += self._tokens[slots].tolist()
        rollout.logprobs += logprobs
        rollout.entropy_sum = sum(entropies, rollout.entropy_sum)
        return rollout
