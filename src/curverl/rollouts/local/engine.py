"""The local engine: sampling on the path that fits the model, within the memory that there is."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from curverl.models import check, hardware
from curverl.models.network import Network
from curverl.rollouts.engine import Request, Rollout, SamplingParams
from curverl.rollouts.local.plain import PlainGenerator
from curverl.rollouts.local.scheduler import Scheduler
from curverl.rollouts.stopping import StopCriteria

log = logging.getLogger(__name__)


class LocalEngine:
    def __init__(self, network: Network, budget: int) -> None:
        """`budget` bounds the tokens in the cache. The fast path is checked first."""
        self.network, self.budget, self.stopping = network, budget, StopCriteria.of(network)
        if obstacle := check.obstacle(network, self._logprob_gap):
            log.warning("Sampling takes the plain, slower path, because %s", obstacle)
        self.is_fast = obstacle is None

    def load_weights(self, network: Network) -> None:
        """Nothing is copied: it samples the learner's own model."""
        self.network = network

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> Iterator[Rollout]:
        left = [dict.fromkeys(request.rollouts) for request in requests]
        while any(left):
            path = (Scheduler if self.is_fast else PlainGenerator)(self.network, self.stopping, self.budget)
            rest = [replace(request, rollouts=list(indices)) for request, indices in zip(requests, left, strict=True)]
            try:
                for rollout in path.generate(rest, params):
                    del left[rollout.request][rollout.index]
                    yield rollout
            except (RuntimeError, MemoryError) as error:
                needed = sum(len(r.rollouts) * (len(r.prompt) + params.max_new_tokens) for r in rest)
                least = params.max_new_tokens // 2
                self.budget = hardware.halved(error, min(self.budget, needed), least, "--sample-budget")
            else:
                return
            hardware.release(self.network.device)

    @torch.no_grad()
    def _logprob_gap(self, network: Network) -> float:
        requests = [Request(prompt, (n,), range(2)) for n, prompt in enumerate(check.prompts(network))]
        rollouts = list(Scheduler(network, self.stopping, 64).generate(requests, SamplingParams(max_new_tokens=3)))
        stock = torch.cat([network.stock_logprobs(requests[r.request].prompt, r.tokens)[0] for r in rollouts])
        sampled = network.tensor([logprob for r in rollouts for logprob in r.logprobs], torch.float32)
        return float((sampled - stock).abs().mean())
