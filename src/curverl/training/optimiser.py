"""AdamW with its state sharded over the ranks, and stored by parameter name so that any number can load it."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from curverl.engine.team import Team
from curverl.training.config import TrainConfig

FILES = "optimizer-*.safetensors"
_STATE = ("step", "exp_avg", "exp_avg_sq")


def learning_rate(config: TrainConfig, step: int) -> float:
    """Steps count from 1. No step gets a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    return config.lr * {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.lr_decay]


class Optimiser:
    def __init__(self, model: Any, config: TrainConfig, team: Team) -> None:
        self.config, self.team = config, team
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": True}
        self.whole: Any
        if team.size == 1:
            self.whole = self.local = torch.optim.AdamW(list(self.names), **options)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.whole = ZeroRedundancyOptimizer(list(self.names), torch.optim.AdamW, **options)
            self.local = self.whole.optim

    def step(self, step: int) -> float:
        """Apply the sum of the ranks' gradients, and return its norm. If that is not finite, nothing changes."""
        gradients = []
        for parameter in self.names:
            # With no gradient, momentum and decay still move a weight.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        self.team.add_up(gradients)
        norm = float(torch.nn.utils.clip_grad_norm_(list(self.names), self.config.grad_clip, foreach=True))
        if math.isfinite(norm):
            self.whole.param_groups[0]["lr"] = learning_rate(self.config, step)
            with self.team.talking():
                self.whole.step()
        self.whole.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        state = {f"{self.names[p]}/{key}": own[key] for p, own in self.local.state.items() for key in _STATE}
        save_file(state, folder / FILES.replace("*", str(self.team.rank)))

    def load(self, folder: Path) -> None:
        ours = {self.names[parameter]: parameter for parameter in self.local.param_groups[0]["params"]}
        for path in folder.glob(FILES):
            with safe_open(path, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    name, _, key = stored.rpartition("/")
                    if name in ours:
                        self.local.state[ours[name]][key] = file.get_tensor(stored).to(ours[name].device, copy=True)
