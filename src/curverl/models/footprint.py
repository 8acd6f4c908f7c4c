"""The bytes that each phase of a run holds, in one process."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from curverl.models.placement import Placement
from curverl.models.sizes import Sizes
from curverl.models.work import Machine, Requests, Work

GIB = 1 << 30


@dataclass(frozen=True)
class Habits:
    """How the scheduler, the gradient and the allocator behave on a kind of device."""

    rows: int  # that decode at once
    prefill_tokens: int  # of one pass that fills the cache
    pack: int  # tokens in a full pack of the gradient
    chunk_logits: int  # that the gradient's head holds at once
    fragmentation: float  # what the allocator holds beyond its tensors, as a share of them


CPU = Habits(rows=256, prefill_tokens=2048, pack=832, chunk_logits=41_000_000, fragmentation=0.05)
CUDA = Habits(rows=1024, prefill_tokens=4096, pack=16_384, chunk_logits=320_000_000, fragmentation=0.05)
SAMPLED_LOGITS = 1 << 25  # that the sampler holds at once
# What a process holds without a model: Python and its libraries, and on a card the CUDA context.
PROCESS_BYTES, CONTEXT_BYTES = GIB // 2, GIB // 2
_WORKSPACE_BYTES = GIB // 2  # of cuBLAS, of kernels as they load, and of recorded graphs
_NCCL_BYTES = GIB
_CUDA_LIBRARY_BYTES = GIB  # on the host


class Phase(NamedTuple):
    device: int
    host: int  # 0 where the device is the CPU


@dataclass(frozen=True)
class Footprint:
    sizes: Sizes
    machine: Machine
    work: Work
    placement: Placement

    @property
    def on_card(self) -> bool:
        return self.machine.card is not None

    @property
    def habits(self) -> Habits:
        return CUDA if self.on_card else CPU

    @cached_property
    def _trained(self) -> int:
        """Of the masters, and so of their gradients."""
        return 4 * sum(self.sizes.trained)

    @cached_property
    def _weights(self) -> int:
        reference = sum(self.sizes.trained) if self.work.has_reference else 0
        return self._trained + (self.sizes.frozen + reference) * self.sizes.itemsize

    @cached_property
    def _state(self) -> Phase:
        moments = 8 * self.sizes.largest_shard(self.machine.processes)
        return Phase(0, moments) if self.placement.state_on_host else Phase(moments, 0)

    @property
    def unavoidable(self) -> Phase:
        """Weights, gradients and optimiser state, and nothing else."""
        return Phase(self._weights + self._trained + self._state.device, self._state.host)

    def cache_tokens(self, budget: int) -> int:
        """Those that the cache holds, which is no more than the requests can use."""
        if not self.work.samples_here:
            return 0
        needs = []
        for requests in self.work.requests:
            rows = self._rows(requests)
            # A group's slowest rollout keeps its prompt after the others have made room for the next group.
            prompts = min(requests.prompts, rows, 2 * -(-rows // requests.rollouts))
            most = rows * requests.new_tokens + prompts * requests.prompt_tokens
            needs.append(max(min(budget, most), requests.longest))
        return max(needs)

    def _rows(self, requests: Requests) -> int:
        return min(requests.prompts * requests.rollouts, self.habits.rows)

    def _copies(self) -> int:
        """Sampling casts each linear weight once, and a CPU also packs it, with any adapter folded in."""
        sizes = self.sizes
        if not self.on_card:
            return (sizes.linear + sizes.head) * sizes.itemsize
        if sizes.itemsize == 4 or not sizes.trained:
            return 0
        return sizes.itemsize * (sum(sizes.trained) if sizes.is_adapted else sizes.linear)

    def sampling(self, budget: int) -> Phase:
        sizes, held = self.sizes, self._weights + self._state.device
        if not self.work.samples_here:
            return self._phase(held)
        parked = 4 * sizes.parkable if self.placement.masters_on_host else 0
        passing = max(map(self._passing, self.work.requests))
        return self._phase(
            held - parked + self._copies() + self.cache_tokens(budget) * sizes.cache_token + passing, parked
        )

    def _passing(self, requests: Requests) -> int:
        """What sampling needs beside the cache. Recorded graphs keep their own memory, so the parts add up."""
        sizes, rows = self.sizes, self._rows(requests)
        read = min(requests.prompts * requests.prompt_tokens, self.habits.prefill_tokens)
        # Logits, log-probabilities, probabilities and their product; a sort's values, indices and workspace.
        tables = 4 + 5 * (requests.sorts and self.on_card) + 4 * requests.penalises
        logits = 4 * tables * min(rows * sizes.vocabulary, SAMPLED_LOGITS)
        seen = 2 * rows * sizes.vocabulary * requests.penalises
        return (read + rows) * sizes.layer_token + logits + seen

    def recomputes(self, budget: int) -> bool:
        return self.work.step.longest > budget

    def gradient(self, budget: int) -> Phase:
        sizes, step, pack = self.sizes, self.work.step, self.habits.pack
        # Prompts take the share of two packs that they have of the tokens. Beside them goes one pack of responses.
        share = step.prompt_tokens / (step.prompt_tokens + step.rollouts * step.new_tokens)
        prompts = min(step.prompts, max(1, int(min(budget, 2 * pack) * share) // step.prompt_tokens))
        prefixes = prompts * step.prompt_tokens
        responses = step.new_tokens * min(prompts * step.rollouts, max(1, pack // step.new_tokens))
        tokens = min(budget, step.longest if sizes.is_plain else prefixes + responses)
        activations = tokens * (sizes.activation_token + sizes.layer_token)  # One layer's gradients are in flight.
        if self.recomputes(budget):
            activations = max(activations, step.longest * (sizes.input_token + 2 * sizes.layer_token))
        activations += 2 * prefixes * sizes.cache_token  # Their keys and values, and the gradients of those.
        held = self._weights + self._trained + self._state.device
        return self._phase(held + activations + self._head(max(min(budget, responses), step.new_tokens)))

    def _head(self, tokens: int) -> int:
        """The logits' temporaries, and weights that are cast for the pass."""
        sizes, entropy = self.sizes, self.work.needs_entropy
        is_cast = sizes.itemsize < 4 and not sizes.is_adapted
        if sizes.is_plain:
            logits = 4 * (4 + 2 * entropy) * self.work.step.longest * sizes.vocabulary
            return logits + is_cast * sizes.itemsize * (sizes.linear + sizes.other_matrices) + self._largest
        each = 4 + 2 * (sizes.itemsize < 4) + 8 * entropy + 8 * sizes.caps_logits
        logits = each * min(tokens * sizes.vocabulary, self.habits.chunk_logits)
        # The head's own copy, and the product that is added to its gradient.
        return logits + is_cast * sizes.itemsize * (2 * sizes.head + sizes.other_matrices)

    @property
    def _largest(self) -> int:
        return 4 * max(self.sizes.trained, default=0)

    def start(self) -> Phase:
        """Loading, and the start-up check, which comes before the optimiser has any state."""
        sizes = self.sizes
        # Its plain pass makes a tied table's gradient twice. A 16-bit model's head is widened to fp32.
        check = self._trained + 2 * self._largest + (4 * sizes.head if sizes.frozen and sizes.itemsize < 4 else 0)
        count, itemsize = (sizes.frozen, sizes.itemsize) if sizes.frozen else (sum(sizes.trained), 4)
        file = count * self.work.file_itemsize
        if not self.on_card:
            return self._phase(self._weights + max(check, self._copies(), file))
        converted = count * itemsize * (itemsize != self.work.file_itemsize)
        return Phase(self._phase(self._weights + max(check, self._copies())).device, self._host(file + converted))

    def step(self) -> Phase:
        return self._phase(self.unavoidable.device + (2 * self._largest if self.placement.state_on_host else 0))

    def saving(self, heap: int) -> Phase:
        """A card's tensors are copied to the host to be written. `heap` is a CPU's peak so far, which it keeps."""
        sizes, held = self.sizes, self._weights + self._state.device
        # An adapter is merged on the host. The base's file is mapped, converted to fp32 by other threads, and copied.
        file, base = (size * sizes.frozen * sizes.is_adapted for size in (self.work.file_itemsize, 4))
        is_converted = sizes.is_adapted and self.work.file_itemsize != 4
        exported = file + base + is_converted * 4 * sizes.small
        if not self.on_card:
            return Phase(max(self._phase(held + exported).device, heap + file + is_converted * base), 0)
        return self._phase(held, max(exported, self._trained, self._state.device))

    def phases(self, sample_budget: int, train_budget: int) -> dict[str, Phase]:
        phases = {
            "start": self.start(),
            "sampling": self.sampling(sample_budget),
            "gradient": self.gradient(train_budget),
            "step": self.step(),
        }
        heap = max(phase.device for phase in phases.values()) if self.sizes.is_adapted else 0
        return phases | {"saving": self.saving(heap)}

    def _phase(self, tensors: int, on_host: int = 0) -> Phase:
        held = int(tensors * (1 + self.habits.fragmentation))
        if not self.on_card:
            return Phase(held + PROCESS_BYTES, 0)
        runtime = CONTEXT_BYTES + _WORKSPACE_BYTES + _NCCL_BYTES * (self.machine.processes > 1)
        return Phase(held + runtime, self._host(on_host + self._state.host))

    @staticmethod
    def _host(tensors: int) -> int:
        return tensors + PROCESS_BYTES + _CUDA_LIBRARY_BYTES
