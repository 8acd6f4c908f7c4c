"""Sampling through the stock forward pass, for models that the fast path does not fit."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from curverl.models.network import Network
from curverl.rollouts.engine import Request, Rollout, SamplingParams
from curverl.rollouts.local.sampler import Sampler
from curverl.rollouts.stopping import StopCriteria


class PlainGenerator:
    """`generate` manages the model's own kind of cache, and we choose each token."""

    def __init__(self, network: Network, stopping: StopCriteria, token_budget: int) -> None:
        self.network, self.stopping, self.token_budget = network, stopping, token_budget

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> Generator[Rollout, None, None]:
        for number, request in enumerate(requests):
            rows = max(1, self.token_budget // (len(request.prompt) + params.max_new_tokens))
            for start in range(0, len(request.rollouts), rows):
                indices = request.rollouts[start : start + rows]
                rollouts = [Rollout(number, index, peak_rows=len(indices)) for index in indices]
                self._generate(request, rollouts, params)
                yield from rollouts

    def _generate(self, request: Request, rollouts: list[Rollout], params: SamplingParams) -> None:
        network, model = self.network, self.network.model
        sampler = Sampler(params, network.vocabulary)
        streams = [sampler.stream(request, rollout.index) for rollout in rollouts]
        prompts = network.tensor([list(request.prompt)] * len(rollouts))
        ended = [False] * len(rollouts)
        seen = None
        if params.repetition_penalty != 1:
            seen = prompts.new_zeros(len(rollouts), network.vocabulary, dtype=torch.bool).scatter_(1, prompts, True)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            tokens, figures = sampler.choose(logits.float(), streams, seen)
            for row, (token, (logprob, entropy)) in enumerate(zip(tokens.tolist(), figures.tolist(), strict=True)):
                if not ended[row]:
                    rollouts[row].tokens.append(token)
                    rollouts[row].logprobs.append(logprob)
                    rollouts[row].entropy_sum += entropy
                    ended[row] = self.stopping.close(rollouts[row], request.prompt, params)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        # `generate` fills every unset option from the checkpoint's suggestions.
        suggested, model.generation_config = model.generation_config, GenerationConfig()
        try:
            with network.autocast():
                model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    max_new_tokens=params.max_new_tokens,
                    logits_processor=[force_choice],
                    stopping_criteria=[lambda *_, **__: network.tensor(ended, torch.bool)],
                )
        finally:
            model.generation_config = suggested
