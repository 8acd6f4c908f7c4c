"""Continuous batching over shared prompts."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curverl.engine.cache import Cache, Layout, Twins
from curverl.engine.choice import Chooser, append
from curverl.engine.graphs import Graphs
from curverl.engine.kernels import frozen_linears, lean_norms
from curverl.engine.network import Network
from curverl.engine.packing import batches, read_stems
from curverl.engine.rollouts import Decoding, Endings, Request, Rollout

_PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class Pace:
    """How a device likes to decode."""

    max_rows: int
    burst: int = 1  # tokens between two looks at the results; a look makes the host wait for a GPU
    row_step: int = 1  # shapes are rounded up to these steps, so that few graphs are recorded
    width_step: int = 1


CPU_PACE = Pace(max_rows=256)
CUDA_PACE = Pace(max_rows=1024, burst=16, row_step=16, width_step=256)


class SharedPromptSampler:
    def __init__(self, network: Network, endings: Endings, token_budget: int, pace: Pace | None = None) -> None:
        """`token_budget` bounds the cached tokens, but one rollout always runs."""
        self.network, self.endings, self.token_budget = network, endings, token_budget
        self.pace = pace or (CUDA_PACE if network.device.type == "cuda" else CPU_PACE)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[Rollout]:
        if not any(request.rollouts for request in requests):
            return
        batch = _Batch(self, requests, decoding)
        with self.network.own_attention(), frozen_linears(self.network, batch.capacity), lean_norms(self.network):
            while batch.waiting or batch.rows:
                with torch.inference_mode():
                    batch.admit()
                    ended = batch.decode()
                yield from ended


@dataclass
class _Row:
    rollout: Rollout
    stream: np.random.Generator
    history: Hashable  # equal for rows of one prompt that have drawn the same tokens


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class _Batch:
    """The state of one `sample` call. Running rollouts fill the cache's first rows."""

    def __init__(self, sampler: SharedPromptSampler, requests: Sequence[Request], decoding: Decoding) -> None:
        self.network, self.endings, self.pace = sampler.network, sampler.endings, sampler.pace
        self.requests, self.decoding = requests, decoding
        self.chooser = Chooser(decoding, self.network.vocabulary)
        self.waiting = deque(Rollout(r, i) for r, request in enumerate(requests) for i in request.rollouts)
        self.unfinished = [len(request.rollouts) for request in requests]
        self.rows: list[_Row | None] = []
        self.stem_places: dict[int, int] = {}

        self.row_tokens = decoding.max_new_tokens
        self.stem_tokens = max(1, *(len(request.prompt) - 1 for request in requests))
        prompts = sum(map(bool, self.unfinished))

        def stems_for(rows: int) -> int:
            # Twice what whole groups need, since a group's slowest rollout keeps its stem.
            return min(prompts, rows, 2 * -(-rows * prompts // len(self.waiting)))

        fitting = (
            rows
            for rows in range(min(self.pace.max_rows, len(self.waiting)), 1, -1)
            if rows * self.row_tokens + stems_for(rows) * self.stem_tokens <= sampler.token_budget
        )
        self.capacity = next(fitting, 1)
        self.stem_capacity = stems_for(self.capacity)
        self.cache = Cache(self.capacity, self.row_tokens, self.stem_capacity, self.stem_tokens)
        self.graphs = Graphs() if self.network.device.type == "cuda" else None
        self.seen: Tensor | None = None
        if decoding.repetition_penalty != 1:
            shape = (self.capacity, self.network.vocabulary)
            self.seen = torch.zeros(shape, dtype=torch.bool, device=self.network.device)

    def admit(self) -> None:
        """Give free rows to waiting rollouts, and close the gaps that remain."""
        self.rows += [None] * min(self.capacity - len(self.rows), len(self.waiting))
        new_requests = []
        for place, row in enumerate(self.rows):
            if row is None and self.waiting:
                if self.waiting[0].request not in self.stem_places and len(self.stem_places) == self.stem_capacity:
                    break
                rollout = self.waiting.popleft()
                request = self.requests[rollout.request]
                self.rows[place] = _Row(rollout, self.chooser.stream(request, rollout.index), rollout.request)
                if rollout.request not in self.stem_places:
                    free = set(range(self.stem_capacity)).difference(self.stem_places.values())
                    self.stem_places[rollout.request] = min(free)
                    new_requests.append(rollout.request)
                if self.seen is not None:
                    self.seen[place].zero_()[list(request.prompt)] = True
        for pack in batches(new_requests, lambda r: len(self.requests[r].prompt), _PREFILL_TOKENS):
            stems = read_stems(self.network, [self.requests[r].prompt for r in pack])
            self.cache.store_stems([self.stem_places[r] for r in pack], stems)
        while None in self.rows:
            if (last := self.rows.pop()) is not None:
                gap = self.rows.index(None)
                self.rows[gap] = last
                self.cache.move(len(self.rows), gap, len(last.rollout.tokens))
                if self.seen is not None:
                    self.seen[gap] = self.seen[len(self.rows)]

    def decode(self) -> list[Rollout]:
        """Extend every row by one burst of tokens, and return the rollouts that ended."""
        rows = [row for row in self.rows if row is not None]
        if not rows:
            return []
        tokens, figures = self._burst(rows)
        ended = []
        for place, (rollout, new, logged) in enumerate(
            zip((row.rollout for row in rows), tokens.tolist(), figures.tolist(), strict=True)
        ):
            for token, (logprob, entropy) in zip(new, logged, strict=True):
                append(rollout, token, logprob, entropy)
                if self.endings.close(rollout, self.requests[rollout.request].prompt, self.decoding):
                    ended.append(rollout)
                    self.rows[place] = None
                    self.unfinished[rollout.request] -= 1
                    if not self.unfinished[rollout.request]:
                        del self.stem_places[rollout.request]
                    break
        return ended

    def _burst(self, rows: list[_Row]) -> tuple[Tensor, Tensor]:
        count, pace = len(rows), self.pace
        # Spare rows repeat the first rollout, in cache rows that no rollout owns.
        spare = min(_round_up(count, pace.row_step), self.capacity) - count
        rollouts = [row.rollout for row in rows + rows[:1] * spare]
        prompts = [self.requests[rollout.request].prompt for rollout in rollouts]
        lengths = [len(rollout.tokens) for rollout in rollouts]
        stem_lengths = [len(prompt) - 1 for prompt in prompts]
        widths = (
            min(_round_up(max(lengths) + pace.burst, pace.width_step), self.row_tokens),
            min(_round_up(max(1, *stem_lengths), pace.width_step), self.stem_tokens),
        )
        token_R = self.network.tensor([(r.tokens or p)[-1] for r, p in zip(rollouts, prompts, strict=True)])
        length_R, *seating = map(self.network.tensor, (lengths, stem_lengths, *self._seats(rows, spare)))
        noise = self.chooser.noise([row.stream for row in rows], pace.burst).to(self.network.device)

        # A recorded graph has fixed shapes, and a GPU gains little from fewer rows.
        twins = self._twins(rows) if pace.burst == 1 and not spare and not self.graphs else None

        def logits(token_R: Tensor, *fields: Tensor) -> Tensor:
            layout = Layout(*fields)
            position_R = layout.stem_length_R + layout.length_R
            attention = self.cache.attention(layout, *widths)
            if twins:
                token_R, position_R, attention = (
                    token_R[twins.first],
                    position_R[twins.first],
                    twins.around(attention),
                )
            return self.network.logits(self.network.hidden(token_R[:, None], position_R[:, None], attention)[:, 0])

        seen = None if self.seen is None else self.seen[:count]
        drawn = []
        for step in range(min(pace.burst, self.row_tokens - min(lengths))):
            # A row that ends inside the burst runs on, within bounds, and its surplus is dropped.
            inputs = (token_R, (length_R + step).clamp_max(self.row_tokens - 1), *seating)
            logits_UV = self.graphs.run(logits, widths, *inputs) if self.graphs else logits(*inputs)
            drawn.append(self.chooser.choose(logits_UV[:count], noise[step], seen, twins.of_row if twins else None))
            token_R[:count] = drawn[-1][0]
        return torch.stack([token for token, _ in drawn], 1), torch.stack([figure for _, figure in drawn], 1)

    def _twins(self, rows: list[_Row]) -> Twins | None:
        places: dict[Hashable, int] = {}
        of_row = [places.setdefault((row.history, *row.rollout.tokens[-1:]), len(places)) for row in rows]
        histories = [object() for _ in places]
        for row, place in zip(rows, of_row, strict=True):
            row.history = histories[place]
        first = np.unique(of_row, return_index=True)[1]
        return Twins(self.network.tensor(first), self.network.tensor(of_row)) if len(places) < len(rows) else None

    def _seats(self, rows: list[_Row], spare: int) -> tuple[list[list[int]], list[int]]:
        places = [self.stem_places[row.rollout.request] for row in rows]
        stems = min(_round_up(max(places) + 1, self.pace.row_step), self.stem_capacity)
        members: list[list[int]] = [[] for _ in range(stems)]
        seats = []
        for row, place in enumerate(places):
            seats.append((place, len(members[place])))
            members[place].append(row)
        width = _round_up(max(map(len, members)), min(self.pace.row_step, 8))
        padded = [rows_of_stem + [0] * (width - len(rows_of_stem)) for rows_of_stem in members]
        return padded, [place * width + seat for place, seat in seats] + [0] * spare
