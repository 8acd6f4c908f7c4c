"""How a run shares the memory among its phases."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from curverl.distributed import World
from curverl.errors import UserError
from curverl.learner.optimiser import Optimiser
from curverl.models import hardware
from curverl.models.network import Network
from curverl.models.placement import Placement, linear_weights
from curverl.models.plan import make_plan
from curverl.models.sizes import Sizes
from curverl.training.planning import Planner, moves
from curverl.training.settings import TrainConfig

log = logging.getLogger(__name__)


class Memory:
    def __init__(
        self, config: TrainConfig, start: str, device: torch.device, world: World, longest_prompt: int
    ) -> None:
        """Made before any weights are loaded. `config` has its precision and `max_new_tokens` chosen."""
        # Every rank plans for the one that has least, so that all decide alike.
        machines = world.gather(hardware.this_machine(device, world.size))
        self._machine = replace(
            min(machines, key=lambda machine: machine.card or 0),
            host=min(machine.host for machine in machines),
            host_at_most=min(machine.host_at_most for machine in machines),
        )
        planner = Planner(start, config.trust_remote_code, self._machine, longest_prompt)
        self._work, self.placement = planner.work(config), Placement()
        try:
            plan = planner.plan(config)
        except UserError as error:
            # A model's own code may need real tensors. Loading it tells of whatever else is wrong.
            log.debug("No plan before loading: %s", error)
            return
        if planner.refuses(plan):
            raise UserError(planner.complaint(config))
        if plan.is_tight:
            log.warning("%s", planner.complaint(config))

    def budgets(self, network: Network) -> tuple[int, int]:
        """Tokens for sampling and for the gradient."""
        hardware.keep_freed_memory()
        plan = make_plan(Sizes.of(network.policy, network.dtype), self._machine, self._work)
        self.placement = plan.placement
        for move in moves(plan.placement):
            log.info("%s", move)
        return plan.sample_budget, plan.train_budget

    @contextmanager
    def sampling(self, network: Network, optimiser: Optimiser) -> Iterator[None]:
        """The policy is only sampled inside this block. However that ends, it can then be saved."""
        optimiser.state_on_host = self.placement.state_on_host
        if not self._work.samples_here:
            yield
            return
        masters = optimiser.masters
        try:
            _empty_card(network.device)
            if self.placement.masters_on_host:
                masters.park(linear_weights(network.model), network.dtype)
                _empty_card(network.device)
            yield
        finally:
            # After an error they stay on the host, since its traceback holds the cache and the card may be full.
            masters.recall()
        _empty_card(network.device)
        masters.restore()


def _empty_card(device: torch.device) -> None:
    """Or what one phase keeps would be cut from the blocks that the other freed, which could then not be reused."""
    if device.type == "cuda":
        hardware.release(device)
