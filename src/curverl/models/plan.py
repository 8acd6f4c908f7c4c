"""The memory plan: the budgets and the placement that make the most of a machine."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from curverl.models.footprint import Footprint, Phase
from curverl.models.placement import Placement
from curverl.models.sizes import Sizes
from curverl.models.work import Machine, Work

_LEAST_TOKENS, _MOST_CACHED, _MOST_TRAINED = 256, 1 << 22, 1 << 16
_CARD_SHARE = 0.99  # so that stored budgets still fit when a resume finds a little less
_CPU_SHARE = 0.4  # of what is spare, since the host is shared and its allocations do not fail
_TIGHT = 0.9
_NEARLY_AS_GOOD = 0.9


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    sample_budget: int
    train_budget: int

    @property
    def placement(self) -> Placement:
        return self.footprint.placement

    @property
    def capacity(self) -> float:
        """Of the device."""
        machine = self.footprint.machine
        return machine.host if machine.card is None else machine.card

    @property
    def phases(self) -> dict[str, Phase]:
        return self.footprint.phases(self.sample_budget, self.train_budget)

    @property
    def peak(self) -> Phase:
        return Phase(*map(max, zip(*self.phases.values(), strict=True)))

    @property
    def cache_tokens(self) -> int:
        return self.footprint.cache_tokens(self.sample_budget)

    @property
    def recomputes(self) -> bool:
        return self.footprint.recomputes(self.train_budget)

    @property
    def fits(self) -> bool:
        return self.peak.device <= self.capacity and self.peak.host <= self.footprint.machine.host

    @property
    def is_tight(self) -> bool:
        """It does not fit, or it nearly fills the device even with one sequence at a time."""
        least = max(phase.device for phase in self.footprint.phases(1, 1).values())
        return not self.fits or least > _TIGHT * self.capacity

    @property
    def is_possible(self) -> bool:
        """Whether there is room for the weights, their gradients and the optimiser's state."""
        (device, host), machine = self.footprint.unavoidable, self.footprint.machine
        return (
            device <= (machine.host_at_most if machine.card is None else machine.card) and host <= machine.host_at_most
        )


def make_plan(sizes: Sizes, machine: Machine, work: Work, placement: Placement | None = None) -> Plan:
    """With `placement`, or else with the one that moves least among those that are nearly the best."""
    placements = [placement] if placement else _placements(sizes, machine, work)
    plans = [_budgeted(Footprint(sizes, machine, work, placement)) for placement in placements]
    if fitting := [plan for plan in plans if not plan.is_tight] or [plan for plan in plans if plan.fits]:
        fitting = [plan for plan in fitting if not plan.recomputes] or fitting
        most = max(plan.cache_tokens for plan in fitting)
        return next(plan for plan in fitting if plan.cache_tokens >= _NEARLY_AS_GOOD * most)

    def harm(plan: Plan) -> tuple[bool, bool, float]:
        # A full card is tried again with less, where a full host ends the process.
        overfills_host = plan.placement != Placement() and plan.peak.host > machine.host
        excess = sum(max(phase.device - plan.capacity, 0) for phase in plan.phases.values())
        return not plan.is_possible, plan.is_possible and overfills_host, excess

    return min(plans, key=harm)


def _placements(sizes: Sizes, machine: Machine, work: Work) -> list[Placement]:
    """In the order of the bytes that they move."""
    if machine.card is None or not sizes.trained:
        return [Placement()]
    parks = (False, True) if work.samples_here and sizes.parkable and sizes.itemsize < 4 else (False,)
    return [Placement(masters, state) for state in (False, True) for masters in parks]


def _budgeted(footprint: Footprint) -> Plan:
    sizes, work = footprint.sizes, footprint.work

    def budget(phase: Callable[[int], Phase], token_bytes: int, most: int) -> int:
        if (card := footprint.machine.card) is None:
            # A power of two, so that it seldom changes from run to run.
            tokens = int(_CPU_SHARE * (footprint.machine.host - phase(1).device) / token_bytes)
            return min(most, 1 << max(tokens, _LEAST_TOKENS).bit_length() - 1)
        steps = range(_LEAST_TOKENS, most + 1, _LEAST_TOKENS)
        fitting = bisect_right(steps, _CARD_SHARE * card, key=lambda tokens: phase(tokens).device)
        # Where the requests use less than a budget allows, it still bounds no more than there is room for.
        room = int((_CARD_SHARE * card - phase(1).device) / token_bytes) + work.step.longest
        return steps[max(0, min(fitting, room // _LEAST_TOKENS) - 1)]

    return Plan(
        footprint,
        work.sample_budget or budget(footprint.sampling, sizes.cache_token, _MOST_CACHED),
        work.train_budget or budget(footprint.gradient, sizes.activation_token, _MOST_TRAINED),
    )
