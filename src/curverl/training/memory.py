"""How a run shares the memory among its phases."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from curverl.distributed import World
from curverl.learner.optimiser import Optimiser
from curverl.models import hardware
from curverl.models.network import Network
from curverl.training.settings import TrainConfig


class Memory:
    def __init__(
        self, config: TrainConfig, start: str, device: torch.device, world: World, longest_prompt: int
    ) -> None:
        """Made before any weights are loaded. `config` has its precision and `max_new_tokens` chosen."""
        self._given = config.sample_budget, config.train_budget

    def budgets(self, network: Network) -> tuple[int, int]:
        """Tokens for sampling and for the gradient."""
        return hardware.choose_budgets(network, *self._given)

    @contextmanager
    def sampling(self, network: Network, optimiser: Optimiser) -> Iterator[None]:
        """The policy is only sampled inside this block. However that ends, it can then be trained and saved."""
        yield
