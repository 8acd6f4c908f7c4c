"""Continuous batching over shared prompts."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curverl.models import patches
from curverl.models.network import Network
from curverl.models.prefixes import batches, read_prefixes
from curverl.ops import decode_cpu
from curverl.ops.attention import Attention, Layout, StoresOf
from curverl.ops.graphs import Graphs
from curverl.rollouts.engine import Request, Rollout, SamplingParams
from curverl.rollouts.local.cache import Duplicates, KVCache
from curverl.rollouts.local.sampler import Sampler, append
from curverl.rollouts.stopping import StopCriteria

_PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class BatchLimits:
    """How a device likes to decode."""

    max_rows: int
    burst: int = 1  # tokens between two looks at the results; a look makes the host wait for a GPU
    row_step: int = 1

    def padded(self, rows: int) -> int:
        """At most four sizes to a doubling, so that few graphs are recorded."""
        step = max(self.row_step, 1 << rows.bit_length() >> 3) if self.row_step > 1 else 1
        return -(-rows // step) * step


CPU_LIMITS = BatchLimits(max_rows=256)
CUDA_LIMITS = BatchLimits(max_rows=1024, burst=16, row_step=16)


class Scheduler:
    def __init__(
        self, network: Network, stopping: StopCriteria, token_budget: int, limits: BatchLimits | None = None
    ) -> None:
        """`token_budget` bounds the cached tokens, but one rollout always runs."""
        self.network, self.stopping, self.token_budget = network, stopping, token_budget
        self.limits = limits or (CUDA_LIMITS if network.device.type == "cuda" else CPU_LIMITS)

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> Iterator[Rollout]:
        if not any(request.rollouts for request in requests):
            return
        batch = _Batch(self, requests, params)
        faster = patches.frozen_linears(self.network, batch.capacity), patches.lean_norms(self.network)
        while batch.waiting or batch.rows:
            ended: list[Rollout] = []
            # The caller runs outside this block, and so sees the stock model.
            with self.network.own_attention(), patches.applied(*faster), torch.inference_mode():
                while not ended and (batch.waiting or batch.rows):
                    batch.admit()
                    batch.close_gaps()
                    ended = batch.decode()
            yield from ended


@dataclass
class _Row:
    rollout: Rollout
    stream: np.random.Generator
    history: Hashable  # equal for rows of one prompt that have drawn the same tokens


def _attention_for(device: torch.device) -> Callable[[StoresOf, Layout], Attention]:
    if device.type != "cuda":
        return decode_cpu.attention
    from curverl.ops import decode_cuda  # Triton comes with PyTorch's CUDA builds only.

    return decode_cuda.attention


class _Batch:
    """The state of one `generate` call. Running rollouts fill the cache's first rows."""

    def __init__(self, scheduler: Scheduler, requests: Sequence[Request], params: SamplingParams) -> None:
        self.network, self.stopping, self.limits = scheduler.network, scheduler.stopping, scheduler.limits
        self.requests, self.params = requests, params
        self.sampler = Sampler(params, self.network.vocabulary)
        self.waiting = deque(Rollout(r, i) for r, request in enumerate(requests) for i in request.rollouts)
        self.unfinished = [len(request.rollouts) for request in requests]
        self.rows: list[_Row | None] = []
        self.prefix_places: dict[int, int] = {}

        self.row_tokens = params.max_new_tokens
        self.prefix_tokens = max(1, *(len(request.prompt) - 1 for request in requests))
        prompts = sum(map(bool, self.unfinished))

        def prefixes_for(rows: int) -> int:
            # Twice what whole groups need, since a group's slowest rollout keeps its prefix.
            return min(prompts, rows, 2 * -(-rows * prompts // len(self.waiting)))

        fitting = (
            rows
            for rows in range(min(self.limits.max_rows, len(self.waiting)), 1, -1)
            if rows * self.row_tokens + prefixes_for(rows) * self.prefix_tokens <= scheduler.token_budget
        )
        self.capacity = next(fitting, 1)
        self.prefix_capacity = prefixes_for(self.capacity)
        self.cache = KVCache(self.capacity, self.row_tokens, self.prefix_capacity, self.prefix_tokens)
        self.attention = _attention_for(self.network.device)
        self.graphs = Graphs() if self.network.device.type == "cuda" else None
        self.seen: Tensor | None = None
        if params.repetition_penalty != 1:
            shape = (self.capacity, self.network.vocabulary)
            self.seen = torch.zeros(shape, dtype=torch.bool, device=self.network.device)

    def admit(self) -> None:
        """Give free rows to waiting rollouts."""
        self.rows += [None] * min(self.capacity - len(self.rows), len(self.waiting))
        new_requests = []
        for place, row in enumerate(self.rows):
            if row is None and self.waiting:
                if (
                    self.waiting[0].request not in self.prefix_places
                    and len(self.prefix_places) == self.prefix_capacity
                ):
                    break
                rollout = self.waiting.popleft()
                request = self.requests[rollout.request]
                self.rows[place] = _Row(rollout, self.sampler.stream(request, rollout.index), rollout.request)
                if rollout.request not in self.prefix_places:
                    free = set(range(self.prefix_capacity)).difference(self.prefix_places.values())
                    self.prefix_places[rollout.request] = min(free)
                    new_requests.append(rollout.request)
                if self.seen is not None:
                    self.seen[place].zero_()[list(request.prompt)] = True
        for pack in batches(new_requests, lambda r: len(self.requests[r].prompt), _PREFILL_TOKENS):
            prefixes = read_prefixes(self.network, [self.requests[r].prompt for r in pack])
            self.cache.store_prefixes([self.prefix_places[r] for r in pack], prefixes)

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
                if self.stopping.close(rollout, self.requests[rollout.request].prompt, self.params):
                    ended.append(rollout)
                    self.rows[place] = None
                    self.unfinished[rollout.request] -= 1
                    if not self.unfinished[rollout.request]:
                        del self.prefix_places[rollout.request]
                    break
        return ended

    def _standing(self, rows: list[_Row]) -> Tensor:
        """Each row's newest token, above its `Layout`. Spare rows hold nothing, in cache rows that no rollout owns."""
        columns = []
        for rollout in (row.rollout for row in rows):
            prompt, prefix = self.requests[rollout.request].prompt, self.prefix_places[rollout.request]
            columns.append(((rollout.tokens or prompt)[-1], len(rollout.tokens), len(prompt) - 1, prefix))
        spare = min(self.limits.padded(len(rows)), self.capacity) - len(rows)
        return self.network.tensor(columns + [(0, 0, 0, 0)] * spare).T.contiguous()

    def _burst(self, rows: list[_Row], standing: Tensor) -> tuple[Tensor, Tensor]:
        count, network, streams = len(rows), self.network, [row.stream for row in rows]
        # A recorded graph has fixed shapes, and a GPU gains little from fewer rows.
        duplicates = self._duplicates(rows) if self.limits.burst == self.limits.row_step == 1 else None

        def hidden(standing: Tensor) -> Tensor:
            token_R, layout = standing[0], Layout(*standing[1:])
            position_R, attention = layout.prefix_length_R + layout.length_R, self.attention(self.cache.of, layout)
            if duplicates:
                token_R, position_R, attention = (
                    token_R[duplicates.first],
                    position_R[duplicates.first],
                    duplicates.around(attention),
                )
            return network.hidden(token_R[:, None], position_R[:, None], attention)[:, 0]

        seen = None if self.seen is None else self.seen[:count]
        token_R, length_R = standing[:2, :count]
        drawn = []
        for _ in range(min(self.limits.burst, self.row_tokens - min(len(row.rollout.tokens) for row in rows))):
            logits_UV = network.logits((self.graphs.run(hidden, standing) if self.graphs else hidden(standing))[:count])
            drawn.append(self.sampler.choose(logits_UV, streams, seen, duplicates.of_row if duplicates else None))
            token_R.copy_(drawn[-1][0])
            # A row that ends inside the burst runs on, within bounds, and its surplus is dropped.
            length_R.add_(1).clamp_max_(self.row_tokens - 1)
        return torch.stack([token for token, _ in drawn], 1), torch.stack([figure for _, figure in drawn], 1)

    def _duplicates(self, rows: list[_Row]) -> Duplicates | None:
        places: dict[Hashable, int] = {}
        of_row = [places.setdefault((row.history, *row.rollout.tokens[-1:]), len(places)) for row in rows]
        histories = [object() for _ in places]
        for row, place in zip(rows, of_row, strict=True):
            row.history = histories[place]
        first = np.unique(of_row, return_index=True)[1]
        return Duplicates(self.network.tensor(first), self.network.tensor(of_row)) if len(places) < len(rows) else None
