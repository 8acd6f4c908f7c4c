"""Continuous batching over shared prompts."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curverl.engine import decode_cpu
from curverl.engine.cache import Cache, Layout, Twins
from curverl.engine.choice import Chooser, append
from curverl.engine.graphs import Graphs
from curverl.engine.kernels import frozen_linears, lean_norms
from curverl.engine.network import Attention, Network
from curverl.engine.packing import batches, read_stems
from curverl.engine.rollouts import Decoding, Endings, Request, Rollout

_PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class Pace:
    """How a device likes to decode."""

    max_rows: int
    burst: int = 1  # tokens between two looks at the results; a look makes the host wait for a GPU
    row_step: int = 1

    def padded(self, rows: int) -> int:
        """At most four sizes to a doubling, so that few graphs are recorded."""
        step = max(self.row_step, 1 << rows.bit_length() >> 3) if self.row_step > 1 else 1
        return -(-rows // step) * step


CPU_PACE = Pace(max_rows=256)
CUDA_PACE = Pace(max_rows=1024, burst=16, row_step=16)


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
                    batch.close_gaps()
                    ended = batch.decode()
                yield from ended


@dataclass
class _Row:
    rollout: Rollout
    stream: np.random.Generator
    history: Hashable  # equal for rows of one prompt that have drawn the same tokens


def _attention_for(device: torch.device) -> Callable[[Cache, Layout], Attention]:
    if device.type != "cuda":
        return decode_cpu.attention
    from curverl.engine import decode_cuda  # Triton comes with PyTorch's CUDA builds only.

    return decode_cuda.attention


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
        self.attention = _attention_for(self.network.device)
        self.graphs = Graphs() if self.network.device.type == "cuda" else None
        self.seen: Tensor | None = None
        if decoding.repetition_penalty != 1:
            shape = (self.capacity, self.network.vocabulary)
            self.seen = torch.zeros(shape, dtype=torch.bool, device=self.network.device)

    def admit(self) -> None:
        """Give free rows to waiting rollouts."""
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

    def close_gaps(self) -> None:
        count = len(self.rows) - self.rows.count(None)
        gaps = [place for place in range(count) if self.rows[place] is None]
        if movers := {place: row for place, row in enumerate(self.rows) if row and place >= count}:
            sources, targets = self.network.tensor([list(movers), gaps])
            self.cache.move(sources, targets, max(len(row.rollout.tokens) for row in movers.values()))
            if self.seen is not None:
                self.seen[targets] = self.seen[sources]
            for gap, row in zip(gaps, movers.values(), strict=True):
                self.rows[gap] = row
        del self.rows[count:]

    def decode(self) -> list[Rollout]:
        """Extend every row by one burst of tokens, and return the rollouts that ended."""
        rows = [row for row in self.rows if row is not None]
        if not rows:
            return []
        tokens, figures = self._burst(rows, self._standing(rows))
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

    def _standing(self, rows: list[_Row]) -> Tensor:
        """Each row's newest token, above its `Layout`. Spare rows hold nothing, in cache rows that no rollout owns."""
        columns = []
        for rollout in (row.rollout for row in rows):
            prompt, stem = self.requests[rollout.request].prompt, self.stem_places[rollout.request]
            columns.append(((rollout.tokens or prompt)[-1], len(rollout.tokens), len(prompt) - 1, stem))
        spare = min(self.pace.padded(len(rows)), self.capacity) - len(rows)
        return self.network.tensor(columns + [(0, 0, 0, 0)] * spare).T.contiguous()

    def _burst(self, rows: list[_Row], standing: Tensor) -> tuple[Tensor, Tensor]:
        count, network, streams = len(rows), self.network, [row.stream for row in rows]
        # A recorded graph has fixed shapes, and a GPU gains little from fewer rows.
        twins = self._twins(rows) if self.pace.burst == self.pace.row_step == 1 else None

        def hidden(standing: Tensor) -> Tensor:
            token_R, layout = standing[0], Layout(*standing[1:])
            position_R, attention = layout.stem_length_R + layout.length_R, self.attention(self.cache, layout)
            if twins:
                token_R, position_R, attention = token_R[twins.first], position_R[twins.first], twins.around(attention)
            return network.hidden(token_R[:, None], position_R[:, None], attention)[:, 0]

        seen = None if self.seen is None else self.seen[:count]
        token_R, length_R = standing[:2, :count]
        drawn = []
        for _ in range(min(self.pace.burst, self.row_tokens - min(len(row.rollout.tokens) for row in rows))):
            logits_UV = network.logits((self.graphs.run(hidden, standing) if self.graphs else hidden(standing))[:count])
            drawn.append(self.chooser.choose(logits_UV, streams, seen, twins.of_row if twins else None))
            token_R.copy_(drawn[-1][0])
            # A row that ends inside the burst runs on, within bounds, and its surplus is dropped.
            length_R.add_(1).clamp_max_(self.row_tokens - 1)
        return torch.stack([token for token, _ in drawn], 1), torch.stack([figure for _, figure in drawn], 1)

    def _twins(self, rows: list[_Row]) -> Twins | None:
        places: dict[Hashable, int] = {}
        of_row = [places.setdefault((row.history, *row.rollout.tokens[-1:]), len(places)) for row in rows]
        histories = [object() for _ in places]
        for row, place in zip(rows, of_row, strict=True):
            row.history = histories[place]
        first = np.unique(of_row, return_index=True)[1]
        return Twins(self.network.tensor(first), self.network.tensor(of_row)) if len(places) < len(rows) else None
