"""The local engine: sampling on the path that fits the model, within the memory that there is."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from curverl.models import check, hardware
from curverl.models.network import Network
from curverl.ops.toolchain import triton_obstacle
from curverl.rollouts.engine import Request, Rollout, SamplingParams
from curverl.rollouts.local.limits import CPU_LIMITS, CUDA_LIMITS, NO_TRITON_LIMITS
from curverl.rollouts.local.plain import PlainGenerator
from curverl.rollouts.local.scheduler import Scheduler
from curverl.rollouts.stopping import StopCriteria

log = logging.getLogger(__name__)


class LocalEngine:
    def __init__(self, network: Network, budget: int) -> None:
        """`budget` bounds the tokens in the cache. The fast path is checked first."""
        self.network, self.budget, self.stopping = network, budget, StopCriteria.of(network)
        self.limits = CUDA_LIMITS if network.device.type == "cuda" else CPU_LIMITS
        no_kernel = triton_obstacle(network.device) if self.limits.triton else None
        obstacle = no_kernel or check.obstacle(network, self._logprob_gap)
        if obstacle and self.limits.triton:
            # The model is to blame only if it also fails without the kernel.
            self.limits, cause = NO_TRITON_LIMITS, no_kernel or f"with the Triton kernel {obstacle}"
            if not (obstacle := check.obstacle(network, self._logprob_gap)):
                log.warning("Sampling is slower, with torch's own attention and no CUDA graphs, because %s", cause)
        if obstacle:
            log.warning("Sampling takes the plain, slower path, because %s", obstacle)
        self.is_fast = obstacle is None

    def load_weights(self, network: Network) -> None:
        """Nothing is copied: it samples the learner's own model."""
        self.network = network

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> Iterator[Rollout]:
        left = [dict.fromkeys(request.rollouts) for request in requests]
        while any(left):
            parts = self.network, self.stopping, self.budget
            path = Scheduler(*parts, self.limits) if self.is_fast else PlainGenerator(*parts)
            rest = [replace(request, rollouts=list(indices)) for request, indices in zip(requests, left, strict=True)]
            try:
                with closing(path.generate(rest, params)) as rollouts:
                    for rollout in rollouts:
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
        scheduler = Scheduler(network, self.stopping, 6 * self.limits.block, self.limits)
        rollouts = list(scheduler.generate(requests, SamplingParams(max_new_tokens=3)))
        stock = torch.cat([network.stock_logprobs(requests[r.request].prompt, r.tokens)[0] for r in rollouts])
        sampled = network.tensor([logprob for r in rollouts for logprob in r.logprobs], torch.float32)
        return float((sampled - stock).abs().mean())
