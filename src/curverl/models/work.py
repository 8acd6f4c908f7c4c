"""What the memory plan is made for: a machine, and the work of a run."""

from dataclasses import dataclass

MANY_PROMPTS = 1 << 20


@dataclass(frozen=True)
class Machine:
    """The bytes that one process may hold."""

    card: float | None  # None where it computes on the CPU
    host: float
    host_at_most: float  # with swap, and with nothing else running
    processes: int = 1
    has_bf16: bool = True


@dataclass(frozen=True)
class Requests:
    """What one process samples in one call, at its longest."""

    prompts: int = MANY_PROMPTS
    rollouts: int = 1  # of each
    prompt_tokens: int = 1024
    new_tokens: int = 4096
    sorts: bool = True  # the whole vocabulary, for top-p
    penalises: bool = False

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.new_tokens


@dataclass(frozen=True)
class Work:
    step: Requests = Requests()
    evaluation: Requests | None = None
    has_reference: bool = False  # a second model, for the KL term
    needs_entropy: bool = False
    samples_here: bool = True  # or on a server
    file_itemsize: int = 4  # of the stored weights, which are mapped into memory as they are read
    sample_budget: int | None = None  # if the user gave it
    train_budget: int | None = None

    @property
    def requests(self) -> list[Requests]:
        return [self.step, *([self.evaluation] if self.evaluation else [])]
