"""The memory plan of a run's settings, and the settings that would fit where those do not."""

from collections.abc import Iterator
from itertools import combinations

from curverl.errors import UserError
from curverl.jsonl import Row
from curverl.models.footprint import GIB
from curverl.models.hardware import DTYPES
from curverl.models.loading import lineage, load_config
from curverl.models.placement import Placement
from curverl.models.plan import Plan, make_plan
from curverl.models.policy import empty_policy
from curverl.models.sizes import Sizes
from curverl.models.work import MANY_PROMPTS, Machine, Requests, Work
from curverl.settings import flag
from curverl.tasks.tokenizing import USUAL_NEW_TOKENS
from curverl.training.settings import TrainConfig

_USUAL_RANK, _SHORTEST_RESPONSE, _MOST_REMEDIES = 16, 256, 3


class Planner:
    """Its methods take settings whose precision is chosen."""

    def __init__(self, start: str, trust_remote_code: bool, machine: Machine, longest_prompt: int) -> None:
        """`start` is a model or an adapter."""
        self.base, self.machine, self.longest_prompt = lineage(start)[0], machine, longest_prompt
        self._stored = load_config(self.base, trust_remote_code)
        self._sizes: dict[tuple[int, str], Sizes] = {}

    def refuses(self, plan: Plan) -> bool:
        """Quantised weights may take less than the plan counts."""
        return not plan.is_possible and not getattr(self._stored, "quantization_config", None)

    def work(self, config: TrainConfig) -> Work:
        new_tokens, asked = config.max_new_tokens or USUAL_NEW_TOKENS, config.eval
        step = Requests(
            -(-config.prompts // self.machine.processes), config.rollouts, self.longest_prompt, new_tokens,
            sorts=config.top_p < 1 and not config.top_k, penalises=config.repetition_penalty != 1,
        )  # fmt: skip
        evaluation = Requests(
            MANY_PROMPTS, asked.samples, self.longest_prompt, asked.max_new_tokens or new_tokens,
            sorts=asked.top_p < 1 and not asked.top_k, penalises=asked.repetition_penalty != 1,
        )  # fmt: skip
        return Work(
            step,
            evaluation if config.evaluates else None,
            has_reference=config.kl > 0 and not config.lora_rank,
            needs_entropy=config.entropy_bonus > 0,
            samples_here=not config.rollout_server,
            file_itemsize=getattr(self._stored.dtype, "itemsize", 4),
            sample_budget=config.sample_budget,
            train_budget=config.train_budget,
        )

    def plan(self, config: TrainConfig) -> Plan:
        """What `train` would do with these settings."""
        if (key := (config.lora_rank, config.precision)) not in self._sizes:
            policy = empty_policy(self.base, config.lora_rank, config.trust_remote_code)
            self._sizes[key] = Sizes.of(policy, DTYPES[config.precision])
        return make_plan(self._sizes[key], self.machine, self.work(config))

    def remedies(self, config: TrainConfig) -> list[Row]:
        """Changes of as few settings as can be, with each of which the plan fits and is not tight."""
        changes = list(self._changes(config))
        found: list[Row] = []
        for count in range(1, len({key for change in changes for key in change}) + 1):
            for chosen in combinations(changes, count):
                joined = {key: value for change in chosen for key, value in change.items()}
                is_new = len(joined) == count and not any(known.keys() <= joined.keys() for known in found)
                if is_new and (budgets := self._roomy(config.model_copy(update=joined))) is not None:
                    found.append({key: value for key, value in (joined | budgets).items() if key in joined})
            if found:
                break
        return found[:_MOST_REMEDIES]

    def _roomy(self, config: TrainConfig) -> Row | None:
        """The budgets of a plan that is not tight."""
        try:
            plan = self.plan(config)
        except UserError:  # peft cannot adapt this model.
            return None
        return None if plan.is_tight else {"sample_budget": plan.sample_budget, "train_budget": plan.train_budget}

    def _changes(self, config: TrainConfig) -> Iterator[Row]:
        """The mildest first."""
        yield from ({key: None} for key in ("sample_budget", "train_budget") if getattr(config, key))
        if config.precision == "fp32":
            yield {"precision": "bf16" if self.machine.has_bf16 else "fp16"}
        if not 0 < config.lora_rank <= _USUAL_RANK:
            yield {"lora_rank": _USUAL_RANK}
        if self.work(config).has_reference:
            yield {"kl": 0}
        tokens = config.max_new_tokens or USUAL_NEW_TOKENS
        while (tokens := tokens // 2) >= _SHORTEST_RESPONSE:
            yield {"max_new_tokens": tokens}

    def complaint(self, config: TrainConfig) -> str:
        """What is wrong with a tight or impossible plan, and what to do."""
        plan, machine = self.plan(config), self.machine
        on_host = "host" if machine.card else "machine"
        if not plan.is_possible:
            device, host = plan.footprint.unavoidable
            if machine.card and device > machine.card:
                need = f"{gib(device)} of the card's {gib(machine.card)}"
            else:
                need = f"{gib(host or device)} of the {on_host}'s {gib(machine.host_at_most)}"
            problem = f"the weights, gradients and optimiser state of {config.model} alone need {need}"
        else:
            is_host = plan.peak.host > machine.host and plan.peak.device <= plan.capacity
            name, phase = max(plan.phases.items(), key=lambda item: item[1][is_host])
            place, free = ("card", machine.card) if machine.card and not is_host else (on_host, machine.host)
            problem = (
                f"memory is tight: the {name} phase may need {gib(phase[is_host])} of the {place}'s free {gib(free)}"
            )
        if machine.processes > 1:
            problem += ", in each process"
        if not (remedies := self.remedies(config)):
            return f"{problem}; use a smaller model, or a machine with more memory"
        return f"{problem}; it would fit with {', or with '.join(map(as_flags, remedies))}"


def as_flags(settings: Row) -> str:
    return " ".join(f"{flag(key)} {value}" for key, value in settings.items())


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def moves(placement: Placement) -> Iterator[str]:
    """The placement in words."""
    if placement.masters_on_host:
        yield "The fp32 weights wait in host memory while 16-bit copies sample."
    if placement.state_on_host:
        yield "The optimiser's state stays in host memory, and passes through the card in each step."
