"""A loaded model: sampling and passes on the paths that fit it, within the memory that there is."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from curverl.engine import hardware
from curverl.engine.endings import find_endings
from curverl.engine.gradient import shared_prompt_pass
from curverl.engine.limits import refuse_unknown_tokens, rope_switch
from curverl.engine.network import Network
from curverl.engine.objective import Branches, Objective
from curverl.engine.plain import PlainSampler, plain_pass
from curverl.engine.probe import fast_path_obstacle
from curverl.engine.rollouts import Decoding, Request, Rollout
from curverl.engine.sampler import SharedPromptSampler
from curverl.errors import UserError

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        precision: str,
        sample_budget: int | None = None,
        train_budget: int | None = None,
    ) -> None:
        """`model` may be a peft model. Budgets that are not given come from the free memory."""
        hardware.keep_freed_memory()
        self.model, self.tokenizer = model, tokenizer
        self.network = Network(
            model.get_base_model() if hasattr(model, "get_base_model") else model, hardware.DTYPES[precision]
        )
        self.endings = find_endings(self.network.model, tokenizer)
        if obstacle := fast_path_obstacle(self.network, self.endings):
            log.warning("This model takes the plain, slower path, because %s", obstacle)
        self.is_fast = obstacle is None
        self._rope_switch = rope_switch(self.network.config)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        # A trained weight is yet to get a gradient and two moments.
        for_sampling, for_training = hardware.choose_budgets(self.network, 12 * trained)
        self.sample_budget, self.train_budget = sample_budget or for_sampling, train_budget or for_training

    def check(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
        """Refuse prompts that the model cannot read, and warn once if it would not read them consistently."""
        refuse_unknown_tokens(prompts, self.network, self.tokenizer)
        longest = max(map(len, prompts), default=0) + max_new_tokens - 1
        if self._rope_switch and longest > self._rope_switch:
            log.warning(
                "This model's RoPE factors change past %d tokens, and a prompt with its response may reach %d. "
                "Once one does, samples depend on their batch, and training scores them with other factors than "
                "drew them (see logprob_gap). Lower --max-new-tokens to stay within that length",
                self._rope_switch, longest,
            )  # fmt: skip
            self._rope_switch = None

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[Rollout]:
        self.check([request.prompt for request in requests], decoding.max_new_tokens)
        left = [dict.fromkeys(request.rollouts) for request in requests]
        while any(left):
            sampler = (SharedPromptSampler if self.is_fast else PlainSampler)(
                self.network, self.endings, self.sample_budget
            )
            rest = [replace(request, rollouts=list(indices)) for request, indices in zip(requests, left, strict=True)]
            try:
                for rollout in sampler.sample(rest, decoding):
                    del left[rollout.request][rollout.index]
                    yield rollout
            except (RuntimeError, MemoryError) as error:
                needed = sum(len(r.rollouts) * (len(r.prompt) + decoding.max_new_tokens) for r in rest)
                self.sample_budget = self._halved(
                    error, min(self.sample_budget, needed), decoding.max_new_tokens // 2, "--sample-budget"
                )
            else:
                return
            self._release()

    def run(
        self,
        groups: Sequence[Branches],
        temperature: float,
        objective: Objective | None,
        network: Network | None = None,
    ) -> list[Tensor]:
        """Each completion's log-probabilities. With an objective, the parameters' gradients become its gradient."""
        while True:
            if objective is not None:
                self.model.zero_grad()
            try:
                return (shared_prompt_pass if self.is_fast else plain_pass)(
                    network or self.network, groups, temperature, objective, self.train_budget
                )
            except (RuntimeError, MemoryError) as error:
                needed = sum(group.size for group in groups)
                self.train_budget = self._halved(error, min(self.train_budget, needed), 1, "--train-budget")
            self._release()

    @staticmethod
    def _halved(error: Exception, budget: int, least: int, flag: str) -> int:
        if not hardware.is_out_of_memory(error):
            raise error
        if budget // 2 < max(least, 1):
            raise UserError(
                "out of memory with one sequence at a time; lower --max-new-tokens, "
                "or use --lora-rank or a smaller model"
            ) from None
        log.warning("Out of memory; trying again with %s %d", flag, budget // 2)
        return budget // 2

    def _release(self) -> None:
        gc.collect()
        if self.network.device.type == "cuda":
            torch.cuda.empty_cache()
