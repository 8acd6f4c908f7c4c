"""What waits in host memory while the card is busy with something else."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    masters_on_host: bool = False  # while 16-bit copies of them sample
    state_on_host: bool = False  # the optimiser's; each tensor's comes to the card for its own step


def linear_weights(model: nn.Module) -> list[Tensor]:
    """The trained weights that only a linear layer reads. It casts them, so a 16-bit copy gives the same result."""
    uses = Counter[Tensor](weight for _, weight in model.named_parameters(remove_duplicate=False))
    weights = (module.weight for module in model.modules() if type(module) is nn.Linear)
    return [weight for weight in weights if weight.requires_grad and uses[weight] == 1]


class Masters:
    """fp32 weights that have left their parameters. Any method may be broken off, and `recall` still finds all."""

    def __init__(self) -> None:
        self._parked: dict[Tensor, tuple[Tensor, torch.device]] = {}

    def park(self, weights: list[Tensor], dtype: torch.dtype) -> None:
        """Leave a copy in `dtype` in each parameter."""
        self.restore()
        for weight in weights:
            self._parked[weight] = weight.data.to(HOST), weight.device
            weight.data = weight.data.to(dtype)

    def recall(self) -> None:
        """Each parameter holds its master again, still on the host. This allocates nothing, and is enough to save."""
        for weight, (master, _) in self._parked.items():
            weight.data = master

    def restore(self) -> None:
        """Each parameter holds its master again, on its device."""
        self.recall()
        for weight, (master, device) in list(self._parked.items()):
            weight.data = master.to(device)
            del self._parked[weight]
