"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from curverl.errors import RankDied, UserError

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # One rank's share of an evaluation can take that much longer than another's.


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.talking():
                dist.all_gather_object(values, value)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """As `gather`, and one rank's `UserError` is raised on all."""
        outcome: T | UserError
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        outcomes: list[Any] = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def lead(self, work: Callable[[], T]) -> T:
        """The first rank does the work while the others wait, and all get its result."""
        result: Any = self.each(work if self.leads else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    @contextmanager
    def leading(self, block: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """The first rank alone enters the context."""
        with ExitStack() as stack:
            self.lead(lambda: stack.enter_context(block()))
            yield

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.size > 1:
            with self.talking():
                for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    pending.wait()

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise RankDied(
                    "another process of this run died; the same command goes on from what was saved", 1
                ) from None
            raise


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team()
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Team(dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
