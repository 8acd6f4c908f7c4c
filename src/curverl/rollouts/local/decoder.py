"""Drawing a burst of tokens for every running row, without waiting for the device in between."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curverl.models.hardware import is_out_of_memory
from curverl.models.network import Network
from curverl.ops import decode_torch
from curverl.ops.attention import Attention, Layout
from curverl.ops.graphs import Graphs
from curverl.ops.native.attention import decoding
from curverl.ops.transfer import upload
from curverl.rollouts.local.limits import BatchLimits
from curverl.rollouts.local.rows import HISTORY, LENGTH, TOKEN, Rows
from curverl.rollouts.local.sampler import Sampler


class Duplicates(NamedTuple):
    """Rollouts that are the same so far pass through the layers once. Each still fills its own blocks."""

    first: Tensor  # the first row of each distinct rollout
    of_row: Tensor  # each row's place in `first`

    def around(self, attention: Attention) -> Attention:
        return lambda layer, *qkv: attention(layer, *(x[self.of_row] for x in qkv))[self.first]


class Decoder:
    def __init__(self, network: Network, sampler: Sampler, rows: Rows, limits: BatchLimits, most_rows: int) -> None:
        self.network, self.sampler, self.rows, self.limits = network, sampler, rows, limits
        self.graphs = Graphs(is_out_of_memory) if limits.triton and network.device.type == "cuda" else None
        self.seen: Tensor | None = None  # each row's tokens, for the repetition penalty
        if sampler.params.repetition_penalty != 1:
            self.seen = torch.empty(most_rows, network.vocabulary, dtype=torch.bool, device=network.device)

    def note_added(self, prompt: Sequence[int], tokens: list[int]) -> None:
        if self.seen is not None:
            self.seen[len(self.rows) - 1].zero_().index_fill_(0, self.network.tensor([*prompt, *tokens]), True)

    def note_kept(self, kept_R: np.ndarray) -> None:
        if self.seen is not None:
            self.seen[: len(self.rows)] = self.seen[upload(np.flatnonzero(kept_R), self.network.device)]

    def close(self) -> None:
        self.seen = None
        if self.graphs:
            self.graphs.close()

    def burst(self) -> tuple[Tensor, Tensor]:
        """Each row's new tokens and their (log-probability, entropy), still on the device."""
        rows, count, streams = self.rows, len(self.rows), [job.stream for job in self.rows.jobs]
        on_host = torch.from_numpy(rows.standing(self.limits.padded(count)))
        standing = upload(on_host, self.network.device)
        # A recorded graph has fixed shapes, and a GPU gains little from fewer rows.
        duplicates = self._duplicates() if self.limits.burst == self.limits.row_step == 1 else None

        def hidden(standing: Tensor) -> Tensor:
            token_R, position_R = standing[:, 0], standing[:, 1] + standing[:, 2]
            attention = self._attention(standing if self.limits.triton else on_host)
            if duplicates:
                token_R, position_R = token_R[duplicates.first], position_R[duplicates.first]
                attention = duplicates.around(attention)
            return self.network.hidden(token_R[:, None], position_R[:, None], attention)[:, 0]

        drawn = []
        for _ in range(min(self.limits.burst, rows.new_tokens - int(rows[LENGTH].min()))):
            hidden_UD = self.graphs.run(hidden, standing) if self.graphs else hidden(standing)
            drawn.append(self._choose(hidden_UD, streams, duplicates))
            standing[:count, 0].copy_(drawn[-1][0])
            # A row that ends inside the burst runs on, within bounds, and its surplus is dropped.
            for copy in [standing] if standing is on_host else [standing, on_host]:
                copy[:count, 1].add_(1).clamp_max_(rows.new_tokens - 1)
        return torch.stack([token for token, _ in drawn], 1), torch.stack([figure for _, figure in drawn], 1)

    def _attention(self, standing: Tensor) -> Attention:
        own = 3 + self.rows.prefix_width
        layout = Layout(standing[:, 1], standing[:, 2], standing[:, 3:own], standing[:, own:])
        if (kind := self.rows.cache.attention) != "triton":
            return (decoding if kind == "native" else decode_torch.attention)(self.rows.cache.of, layout)
        from curverl.ops import decode_triton  # Triton comes with PyTorch's CUDA builds only.

        return decode_triton.attention(self.rows.cache.of, layout)

    def _choose(
        self, hidden_UD: Tensor, streams: list[np.random.Generator], duplicates: Duplicates | None
    ) -> tuple[Tensor, Tensor]:
        """From the logits of a few rows at a time."""
        chunks = -(-len(streams) // max(self.limits.logits // self.network.vocabulary, 1))
        size, drawn = -(-len(streams) // chunks), []
        for start in range(0, len(streams), size):
            part = slice(start, min(start + size, len(streams)))
            needed, source_R = duplicates.of_row[part].unique(return_inverse=True) if duplicates else (part, None)
            seen = None if self.seen is None else self.seen[part]
            drawn.append(self.sampler.choose(self.network.logits(hidden_UD[needed]), streams[part], seen, source_R))
        return torch.cat([token for token, _ in drawn]), torch.cat([figure for _, figure in drawn])

    def _duplicates(self) -> Duplicates | None:
        histories = self.rows[HISTORY] * self.network.vocabulary + self.rows[TOKEN]
        _, first, of_row = np.unique(histories, return_index=True, return_inverse=True)
        self.rows[HISTORY][:] = of_row
        if len(first) == len(of_row):
            return None
        return Duplicates(upload(first, self.network.device), upload(of_row, self.network.device))
