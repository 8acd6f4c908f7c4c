"""Comparing the server's model with the trainer's, by their log-probabilities of one fixed text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from curverl.advantages.rewards import Floats
from curverl.models.network import Network
from curverl.rollouts.server.client import Client
from curverl.rollouts.server.info import ServerInfo

_TEXT = (
    "A ferry leaves the island every 45 minutes, starting at 6:15. Mara reaches the pier at 9:40, buys 3 tickets at "
    "$12 each, and pays with a $50 note. How long does she wait, and what change does she get? Ferries go at 7:00, "
    "7:45, 8:30, 9:15 and 10:00, so she waits 20 minutes. Her change is 50 - 3 x 12 = 14 dollars."
)
_TOKENS = 128
_STRIDE = 17  # One weight in this many is perturbed. A prime reaches every row and column.


def gap(one: Floats, other: Floats) -> float:
    """The median, since wrong weights move every token, while rounding can send a few to another expert."""
    return float(np.median(np.abs(one - other)))


@dataclass(frozen=True)
class Reading:
    server: Floats
    trainer: Floats

    @property
    def gap(self) -> float:
        return gap(self.server, self.trainer)


@dataclass(frozen=True)
class Probe:
    tokens: list[int]

    @classmethod
    def of(cls, network: Network, info: ServerInfo) -> "Probe":
        length = min(_TOKENS, info.max_length - 1, network.context or _TOKENS)
        tokens = [*network.tokenizer.encode(_TEXT), *range(16)]  # A small vocabulary may hold none of that text.
        return cls([token % network.vocabulary for token in tokens[:length]])

    def read(self, client: Client, model: str, network: Network) -> Reading:
        with torch.no_grad():
            logprobs, _ = network.stock_logprobs(self.tokens[:1], self.tokens[1:])
        return Reading(self.on_server(client, model), logprobs.cpu().double().numpy())

    def on_server(self, client: Client, model: str) -> Floats:
        """A prompt's log-probabilities come before any temperature, filter or penalty, and never from the cache."""
        body = {"model": model, "prompt": self.tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        places = client.call("/v1/completions", body)["choices"][0]["prompt_logprobs"]
        pairs = zip(places[1:], self.tokens[1:], strict=True)
        return np.array([place[str(token)]["logprob"] for place, token in pairs], dtype=float)


@contextmanager
def perturbed(network: Network) -> Iterator[None]:
    """Inside this block every trained tensor is far from what it was. Afterwards it is the same to the bit."""
    saved, generator = [], torch.Generator().manual_seed(0)
    try:
        for parameter in network.policy.parameters():
            if parameter.requires_grad:
                some = parameter.detach().view(-1)[::_STRIDE]
                saved.append((some, some.to("cpu", copy=True)))
                # At least a fresh layer's size, since a new adapter is 0.
                size = max(float(some.float().square().mean().sqrt()), parameter.numel() ** -0.25)
                some += size * torch.randn(len(some), generator=generator).to(some)
        yield
    finally:
        for some, values in saved:
            some.copy_(values)
