"""Keeping the server's weights the trainer's, and making sure of it."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from curverl.advantages.rewards import Floats
from curverl.errors import UserError
from curverl.jsonl import Row
from curverl.models.network import Network
from curverl.rollouts.server.client import Client
from curverl.rollouts.server.info import ServerInfo, inspect, lora_rank
from curverl.rollouts.server.probe import Probe, Reading, gap, perturbed
from curverl.rollouts.server.weights import FULL, LORA, Uploader, new_name

log = logging.getLogger(__name__)

VERSION = "/weight_info"
# The gap that rounding can always explain, and the one that it never can, in fp32 and in 16 bits.
_FP32, _HALF = (2e-5, 2e-3), (0.02, 0.15)
_MARGIN = 5  # between those, this many times the gap that was measured


@dataclass(frozen=True)
class Served:
    """Weights that the server was seen to hold."""

    info: ServerInfo
    model: str  # the name to ask for
    version: str  # the label that we gave them
    probe: Probe
    logprobs: Floats  # the server's, of the probe
    tolerance: float

    def check_version(self, client: Client, answer: Row) -> None:
        """`answer` is the server's to `VERSION`. Runs set the label before they push, and a restart clears it."""
        if (version := answer["weight_version"]) == "default":
            raise client.lost("has restarted, and so lost the run's weights")
        if version != self.version:
            raise client.lost("was given other weights by another client", "it has no other client")

    def check_weights(self, client: Client) -> None:
        """Notices also a client that changes the weights and leaves the label."""
        self.check_version(client, client.call(VERSION))
        if not (moved := gap(self.probe.on_server(client, self.model), self.logprobs)) <= self.tolerance:
            what = f"was given other weights by another client (its log-probabilities moved by {moved:.2g})"
            raise client.lost(what, "it has no other client")


class WeightSync:
    """A real update can be smaller than rounding, so that its loss would not show in the log-probabilities.

    So a large one is rehearsed at the start, and again whenever a push looks doubtful.
    """

    def __init__(self, client: Client, folder: Path, max_length: int) -> None:
        self.client, self.max_length, self.uploader = client, max_length, Uploader(client, folder)
        self._served: Served | None = None
        self._last: Reading | None = None

    def push(self, network: Network) -> Served:
        """Give the server these weights, or raise a `UserError` that says why it does not hold them."""
        client, before, last = self.client, self._served, self._last
        self._served, version = None, new_name(network)
        if before and (found := client.call(VERSION)["weight_version"]) != before.version:
            if found != "default":
                before.check_version(client, {"weight_version": found})
            log.warning("The rollout server has restarted, and is given the weights again")
            before = None
        info = before.info if before else self._take_over(network)
        client.call("/update_weight_version", {"new_version": version})
        probe = Probe.of(network, info)
        if before and last:
            model, reading = self._upload(network, info, probe)
            tolerance = before.tolerance
            self._refuse_stale(reading, _bounds(network, info)[1], version)
        if not (before and last) or reading.gap > tolerance or _stood_still(last, reading):
            model, reading, tolerance = self._rehearse(network, info, probe, version)
        self._served, self._last = Served(info, model, version, probe, reading.server, tolerance), reading
        return self._served

    def _take_over(self, network: Network) -> ServerInfo:
        info = inspect(self.client, network, self.max_length)
        if lora_rank(network) and self.client.call(VERSION)["weight_version"].startswith(FULL):
            raise UserError(
                f"{self.client.name} holds the weights of a run without LoRA; restart it, so that it has the base again"
            )
        self.uploader.clear_leftovers()
        return info

    def _upload(self, network: Network, info: ServerInfo, probe: Probe) -> tuple[str, Reading]:
        model = self.uploader.upload(network, info)
        return model, probe.read(self.client, model, network)

    def _rehearse(self, network: Network, info: ServerInfo, probe: Probe, version: str) -> tuple[str, Reading, float]:
        """Push a large change to every trained tensor, and then the real weights."""
        with perturbed(network):
            _, rehearsal = self._upload(network, info, probe)
        model, reading = self._upload(network, info, probe)
        least, most = _bounds(network, info)
        if not reading.gap <= most:
            raise UserError(
                f"{self.client.name} does not compute the run's model: its log-probabilities differ by "
                f"{reading.gap:.2g}, and rounding explains {most}. It was started with {info.source}. Start it with "
                "the model that --model names, not quantised and with no override of its config"
            )
        tolerance = min(max(least, _MARGIN * reading.gap), most)
        self._refuse_stale(rehearsal, max(least, _MARGIN * reading.gap), version)
        return model, reading, tolerance

    def _refuse_stale(self, reading: Reading, tolerance: float, version: str) -> None:
        if not reading.gap <= tolerance:
            if self.client.call(VERSION)["weight_version"] != version:
                raise self.client.lost("restarted or was taken by another client during a push")
            hint = "no --lora-target-modules" if version.startswith(LORA) else "no quantisation"
            raise UserError(
                f"{self.client.name} keeps stale weights: it accepted a push, but its log-probabilities then differed "
                f"from the trainer's by {reading.gap:.2g}, and rounding explains {tolerance:.2g}. Restart it with "
                f"{hint}. If this comes back, it cannot update all of this model, so train without --rollout-server"
            )


def _bounds(network: Network, info: ServerInfo) -> tuple[float, float]:
    return _FP32 if network.dtype == info.dtype == torch.float32 else _HALF


def _stood_still(before: Reading, after: Reading) -> bool:
    """An idle server repeats its rounding, so its answer is the same to the bit only if its weights may be."""
    return np.array_equal(before.server, after.server) and not np.array_equal(before.trainer, after.trainer)
