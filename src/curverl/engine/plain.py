"""Sampling and the gradient through the stock forward pass, for models that the fast paths do not fit."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from curverl.engine.choice import Chooser, append
from curverl.engine.kernels import recomputed_layers
from curverl.engine.network import Network
from curverl.engine.objective import Branches, Objective, kl_estimate
from curverl.engine.rollouts import Decoding, Endings, Request, Rollout


class PlainSampler:
    """`generate` manages the model's own kind of cache, and we choose each token."""

    def __init__(self, network: Network, endings: Endings, token_budget: int) -> None:
        self.network, self.endings, self.token_budget = network, endings, token_budget

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[Rollout]:
        for number, request in enumerate(requests):
            rows = max(1, self.token_budget // (len(request.prompt) + decoding.max_new_tokens))
            for start in range(0, len(request.rollouts), rows):
                rollouts = [Rollout(number, index) for index in request.rollouts[start : start + rows]]
                self._generate(request, rollouts, decoding)
                yield from rollouts

    def _generate(self, request: Request, rollouts: list[Rollout], decoding: Decoding) -> None:
        network, model = self.network, self.network.model
        chooser = Chooser(decoding, network.vocabulary)
        streams = [chooser.stream(request, rollout.index) for rollout in rollouts]
        prompts = network.tensor([list(request.prompt)] * len(rollouts))
        ended = [False] * len(rollouts)
        seen = None
        if decoding.repetition_penalty != 1:
            seen = prompts.new_zeros(len(rollouts), network.vocabulary, dtype=torch.bool).scatter_(1, prompts, True)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            tokens, figures = chooser.choose(logits.float(), streams, seen)
            for row, (token, (logprob, entropy)) in enumerate(zip(tokens.tolist(), figures.tolist(), strict=True)):
                if not ended[row]:
                    append(rollouts[row], token, logprob, entropy)
                    ended[row] = self.endings.close(rollouts[row], request.prompt, decoding)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        # `generate` fills every unset option from the checkpoint's suggestions.
        suggested, model.generation_config = model.generation_config, GenerationConfig()
        try:
            with network.autocast():
                model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    max_new_tokens=decoding.max_new_tokens,
                    logits_processor=[force_choice],
                    stopping_criteria=[lambda *_, **__: network.tensor(ended, torch.bool)],
                )
        finally:
            model.generation_config = suggested


def plain_pass(
    network: Network, groups: Sequence[Branches], temperature: float, objective: Objective | None, budget: int
) -> list[Tensor]:
    """As `shared_prompt_pass`, one whole sequence at a time."""
    logprobs = []
    for group, completion in ((g, c) for g in groups for c in g.completions):
        tokens = network.tensor([*group.prompt, *completion.tokens])
        with torch.set_grad_enabled(objective is not None), recomputed_layers(network, len(tokens) > budget):
            with network.autocast():
                logits = network.model(input_ids=tokens[None, :-1], use_cache=False).logits
            logp_TV = (logits[0, len(group.prompt) - 1 :].float() / temperature).log_softmax(-1)
            logp = logp_TV.gather(1, tokens[len(group.prompt) :, None])[:, 0]
            logprobs.append(logp.detach())
            if objective is not None:
                loss = -completion.advantage * logp.sum()
                if completion.reference_logprobs is not None:
                    loss += objective.kl * completion.count * kl_estimate(logp, completion.reference_logprobs).sum()
                if objective.entropy_bonus:
                    loss += objective.entropy_bonus * completion.count * (logp_TV.exp() * logp_TV).sum()
                (loss / objective.denominator).backward()
    return logprobs
