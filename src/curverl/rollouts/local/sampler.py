"""From logits to the next token."""

from collections.abc import Sequence
from math import isqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curverl.ops.native.softmax import Softmax
from curverl.ops.transfer import upload
from curverl.rollouts.engine import Request, SamplingParams

_NUCLEUS_GUESS = 128


class _Softmax:
    """As `Softmax`, in torch's own operations."""

    def __init__(self, logits_TV: Tensor, temperature: float) -> None:
        self._logp_TV = (logits_TV if temperature == 1 else logits_TV / temperature).log_softmax(-1)
        self._probs_TV = self._logp_TV.exp()
        self.entropy_T = -torch.linalg.vecdot(self._probs_TV, self._logp_TV)

    def logprobs(self, row_R: Tensor, token_R: Tensor) -> Tensor:
        return self._logp_TV[row_R, token_R]

    def probabilities(self) -> Tensor:
        return self._probs_TV


class Sampler:
    """Draws tokens by two exponential races: among blocks of the vocabulary, then inside the winner.

    That takes about 2 sqrt(V) random numbers a token, so each rollout can afford a stream of its own. Unlike
    an inverse CDF, a race almost never changes its winner when batching changes the logits' rounding.
    """

    def __init__(self, params: SamplingParams, vocabulary: int, is_native: bool = False) -> None:
        self.params, self._softmax = params, Softmax if is_native else _Softmax
        self.vocabulary = vocabulary
        self.block = 1 << isqrt(vocabulary).bit_length()
        self.blocks = -(-vocabulary // self.block)

    @staticmethod
    def stream(request: Request, index: int) -> np.random.Generator:
        return np.random.default_rng([*request.key, index])

    def choose(
        self,
        logits_UV: Tensor,
        streams: Sequence[np.random.Generator],
        seen_RV: Tensor | None,
        source_R: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and (log-probability, entropy) at the temperature, before any filter or penalty.

        Where rollouts share logits, `source_R` says which are whose.
        """
        if source_R is None:
            source_R = torch.arange(len(logits_UV), device=logits_UV.device)
        temperature = self.params.temperature or 1.0
        softmax = self._softmax(logits_UV, temperature)
        probs, row_R = softmax.probabilities(), source_R
        if seen_RV is not None:
            logits_RV, penalty = logits_UV[source_R], self.params.repetition_penalty
            penalised = torch.where(logits_RV < 0, logits_RV * penalty, logits_RV / penalty)
            probs = (torch.where(seen_RV, penalised, logits_RV) / temperature).softmax(-1)
            row_R = torch.arange(len(probs), device=probs.device)
        greedy = self.params.temperature == 0
        token_R = probs.argmax(-1)[row_R] if greedy else self._race(self.truncate(probs), row_R, streams)
        if seen_RV is not None:
            seen_RV.scatter_(1, token_R[:, None], True)
        return token_R, torch.stack([softmax.logprobs(source_R, token_R), softmax.entropy_T[source_R]], dim=1)

    def truncate(self, probs_RV: Tensor) -> Tensor:
        """Zero what top-k and then top-p rule out. Ties at the edge stay in."""
        top_k, top_p = min(self.params.top_k, self.vocabulary), self.params.top_p
        if top_k:
            top = probs_RV.topk(top_k).values
            floor = _nucleus_floor(top, top_p * top.sum(-1, keepdim=True)) if top_p < 1 else top[:, -1:]
        elif top_p == 1:
            return probs_RV
        elif probs_RV.is_cuda:
            floor = _nucleus_floor(probs_RV.sort(descending=True).values, top_p)
        else:
            # A CPU sorts slowly, and few rows have a nucleus wider than the guess.
            top = probs_RV.topk(min(_NUCLEUS_GUESS, self.vocabulary)).values
            floor, wide = _nucleus_floor(top, top_p), top.sum(-1) < top_p
            floor[wide] = _nucleus_floor(probs_RV[wide].sort(descending=True).values, top_p)
        return probs_RV.masked_fill_(probs_RV < floor, 0)

    def _race(self, probs: Tensor, row_R: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
        # A GPU is still busy with the logits while the host draws these.
        draws = np.empty((len(streams), self.blocks + self.block), np.float32)
        for stream, row in zip(streams, draws, strict=True):
            row[:] = stream.standard_exponential(len(row))
        noise = upload(draws, probs.device).clamp_min_(1e-30)
        if spare := self.blocks * self.block - self.vocabulary:
            probs = F.pad(probs, (0, spare))
        grid = probs.view(-1, self.blocks, self.block)
        block_R = (grid.sum(-1)[row_R] / noise[:, : self.blocks]).argmax(-1)
        return block_R * self.block + (grid[row_R, block_R] / noise[:, self.blocks :]).argmax(-1)


def _nucleus_floor(descending: Tensor, mass: Tensor | float) -> Tensor:
    last = (descending.cumsum(-1) < mass).sum(-1, keepdim=True)
    return descending.gather(1, last.clamp_max(descending.shape[1] - 1))
