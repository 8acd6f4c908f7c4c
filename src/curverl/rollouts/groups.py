"""A step's graded groups, drawn by all ranks together."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from curverl.distributed import World
from curverl.errors import UserError, excerpt
from curverl.grading.settings import OnFailure
from curverl.rollouts.engine import Request, RolloutEngine, SamplingParams
from curverl.rollouts.graded import Graded, graded_rollouts
from curverl.rollouts.settings import GroupSettings
from curverl.tasks.task import Prompt, Task

log = logging.getLogger(__name__)

_TRAINING = 3  # Keeps these random numbers apart from the data order's and evaluation's.


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    members: list[Graded]
    rewards: list[float]  # NaN for a rollout that is left out
    displaced: tuple[Graded, float] | None = None  # the rollout whose place, the last, a replayed success took

    @property
    def fresh(self) -> "Group":
        """As it was sampled."""
        return self._with_last(*self.displaced) if self.displaced else self

    def replaying(self, success: Graded) -> "Group":
        return replace(self._with_last(success, 1.0), displaced=(self.members[-1], self.rewards[-1]))

    def _with_last(self, member: Graded, reward: float) -> "Group":
        return Group(self.prompt, [*self.members[:-1], member], [*self.rewards[:-1], reward])

    @property
    def shaping(self) -> list[float]:
        return [member.verdict.shaping_sum for member in self.members]

    @property
    def has_gradient(self) -> bool:
        return len(self._distinct_rewards) > 1

    @property
    def is_all_wrong(self) -> bool:
        return self._distinct_rewards == {0}

    @property
    def _distinct_rewards(self) -> set[float]:
        return {reward for reward in self.rewards if not math.isnan(reward)}


@dataclass(frozen=True)
class Collector:
    settings: GroupSettings
    engine: RolloutEngine
    task: Task
    prompts: Sequence[Prompt]
    params: SamplingParams
    seed: int
    world: World
    steps: int
    on_failure: Mapping[str, OnFailure]  # by the name of the task
    recall: Callable[[int], Graded | None] | None = None  # a prompt's stored success
    longest: dict[int, int] = field(default_factory=dict)  # the tokens of each prompt's longest rollout, last time

    def collect(
        self, step: int, drawn: Sequence[int], first_slot: int = 0, on_group: Callable[[int, Group], None] | None = None
    ) -> list[Group]:
        """A group for each of these places in `prompts`. Its randomness is that of its slot in the step.

        One that is all wrong replays its prompt's stored success, or else doubles, as far as the settings allow.
        `on_group` gets each of this rank's groups, and its slot, as soon as it is final.
        """
        world, prompts = self.world, [self.prompts[number] for number in drawn]
        most = self.settings.max_rollouts or self.settings.rollouts

        def own_groups() -> dict[int, Group]:
            members, groups = defaultdict[int, list[Graded]](list), {}
            wanted, slots = range(self.settings.rollouts), set(range(world.rank, len(prompts), world.size))
            while slots:
                requests = [
                    self._request(number, step, first_slot + slot, wanted if slot in slots else ())
                    for slot, number in enumerate(drawn)
                ]
                for graded in graded_rollouts(self.engine, self.task, prompts, requests, self.params, step, self.steps):
                    slot = graded.rollout.request
                    members[slot].append(graded)
                    if len(members[slot]) < wanted.stop:
                        continue
                    groups[slot] = self._group(drawn[slot], members[slot])
                    if wanted.stop == most or not groups[slot].is_all_wrong:
                        slots.remove(slot)
                        if on_group:
                            on_group(first_slot + slot, groups[slot])
                if wanted.stop == most:
                    break
                wanted = range(wanted.stop, min(2 * wanted.stop, most))
            return groups

        groups = {slot: group for share in world.on_each(own_groups) for slot, group in share.items()}
        for slot, number in enumerate(drawn):
            self.longest[number] = max(member.rollout.length for member in groups[slot].fresh.members)
        return [groups[slot] for slot in range(len(prompts))]

    def _request(self, number: int, step: int, slot: int, rollouts: Sequence[int]) -> Request:
        key, expected = (self.seed, _TRAINING, step, slot), self.longest.get(number, self.params.max_new_tokens)
        return Request(self.prompts[number].tokens, key, rollouts, expected_tokens=expected)

    def _group(self, number: int, members: list[Graded]) -> Group:
        prompt, members = self.prompts[number], sorted(members, key=lambda member: member.rollout.index)
        group = Group(prompt, members, [self._reward(member, prompt) for member in members])
        stored = self.recall(number) if self.recall and group.is_all_wrong else None
        return group.replaying(stored) if stored else group

    def _reward(self, graded: Graded, prompt: Prompt) -> float:
        if graded.rollout.truncated and self.settings.truncated != "grade":
            return 0.0 if self.settings.truncated == "zero" else math.nan
        if graded.verdict.reward is None:
            return 0.0 if self.on_failure[prompt.problem.task] == "zero" else math.nan
        return graded.verdict.reward

    def report_failures(self, groups: list[Group]) -> None:
        """Warn of a step's failed gradings, and stop if they leave nothing to learn from."""
        groups = [group.fresh for group in groups]
        for task in dict.fromkeys(group.prompt.problem.task for group in groups):
            own = [(g.prompt.problem, m.verdict) for g in groups if g.prompt.problem.task == task for m in g.members]
            if not (failed := [(problem, verdict) for problem, verdict in own if verdict.reward is None]):
                continue
            problem, verdict = failed[0]
            example = f"On problem {problem.id}{task and ' of ' + task} ({excerpt(problem.text)}), {verdict.failure}"
            if self.on_failure[task] == "zero":
                log.warning("The grader failed on %d responses, which count as wrong. %s", len(failed), example)
            elif len(failed) == sum(len(group.members) for group in groups):
                raise UserError(
                    f"the grader failed on every response of a step. {example}. Fix it or give "
                    "--grader-failures zero, then run the command again"
                )
            else:
                log.warning(
                    "The grader failed on %d responses, which are left out of the reward (--grader-failures zero "
                    "counts them as wrong). %s", len(failed), example,
                )  # fmt: skip
