"""The loop."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np

from curverl.advantages.estimator import Estimator
from curverl.advantages.rewards import Floats, Ints
from curverl.errors import RankDied, Stopped, UserError
from curverl.jsonl import Row
from curverl.learner.learner import Learner
from curverl.learner.optimiser import Optimiser
from curverl.progress import progress
from curverl.rollouts.engine import RolloutEngine
from curverl.rollouts.groups import Collector, Group
from curverl.training.curriculum import Curriculum
from curverl.training.metrics import Stopwatch, replay_row
from curverl.training.recorder import Recorder
from curverl.training.replay import ReplayStore
from curverl.training.self_imitation import SelfImitation
from curverl.training.settings import StepSettings
from curverl.training.signals import Signals
from curverl.training.validation import Validation


@dataclass
class Trainer:
    settings: StepSettings
    curriculum: Curriculum
    engine: RolloutEngine
    collector: Collector
    estimator: Estimator
    learner: Learner
    optimiser: Optimiser
    measure: Callable[..., Row]  # a step's metrics
    recorder: Recorder
    validation: Validation
    signals: Signals
    sampling: Callable[[], AbstractContextManager[None]]  # gives the memory to the engine
    replay: ReplayStore | None = None
    imitation: SelfImitation | None = None
    overlaps: bool = False  # The engine samples on by itself, so finished groups can be learnt from meanwhile.

    def train(self, on_step: Callable[[Row], object] | None = None) -> None:
        """Go on from the recorder's step to the last, and export the model."""
        recorder = self.recorder
        if recorder.step:
            self.load_state_dict(recorder.restore())
        self.engine.load_weights(self.learner.network)
        self.validation.before(recorder.step)
        with self.signals.caught(), progress("Training", self.settings.steps, recorder.step) as advance:
            try:
                while recorder.step < self.settings.steps:
                    self.validation.during(recorder.step)
                    row = self.step(recorder.step + 1)
                    advance(f"reward {row['reward'] or 0:.3f}, {row['useful_groups']:.0%} of groups with a gradient")
                    if on_step:
                        self._tell(on_step, row)
            except (Stopped, UserError) as error:
                if not isinstance(error, RankDied):
                    recorder.save_if_whole()
                raise
        recorder.export()
        self.validation.after(recorder.step)

    def _tell(self, on_step: Callable[[Row], object], row: Row) -> None:
        try:
            on_step(copy.deepcopy(row))
        except BaseException:
            self.recorder.save_if_whole()  # Raising is how a callback ends a run.
            raise

    def step(self, step: int) -> Row:
        """One on-policy update. Returns its metrics."""
        watch = Stopwatch()
        with watch.phase("sample"), self.sampling():
            drawn_B, groups = self.collect(step)
        rewards_BN, shaping_BN = _padded([g.rewards for g in groups]), _padded([g.shaping for g in groups])
        shares_B = self.curriculum.shares(drawn_B)
        weighed = self.estimator.advance(rewards_BN, mask=~np.isnan(rewards_BN), shaping=shaping_BN, shares=shares_B)
        weighed = self.curriculum.advance(drawn_B, weighed)
        with watch.phase("gradient"):
            batch = groups, weighed.advantages
            gradient = self.learner.backward(*(self.imitation.extend(step, *batch) if self.imitation else batch))
        with self.signals.held():
            with watch.phase("optimizer"):
                update = self.optimiser.step(step)
            row = self.measure(step, groups, weighed, **gradient, **vars(update), **watch.read())
            if self.replay is not None:
                self.replay.remember(drawn_B, groups)
                row |= replay_row(groups, len(self.replay))
            self.recorder.record(row, groups, self.state_dict())
        self.recorder.check_health(groups)
        self.engine.load_weights(self.learner.network)
        return row

    def collect(self, step: int) -> tuple[Ints, list[Group]]:
        """The prompts drawn, and their graded groups."""
        settings, drawn, groups = self.settings, list[int](), list[Group]()
        on_group = partial(self._learn_ahead, drawn) if self.overlaps and self.estimator.weighs_groups_apart else None
        for _ in range(settings.refill_cap if settings.refill else 1):
            drawn += self.curriculum.draw(settings.prompts).tolist()
            groups += self.collector.collect(step, drawn[len(groups) :], len(groups), on_group)
            if sum(group.fresh.has_gradient for group in groups) >= settings.prompts:
                break
        self.collector.report_failures(groups)
        return np.array(drawn), groups

    def _learn_ahead(self, drawn: list[int], slot: int, group: Group) -> None:
        # The second row stands for the step's largest group.
        rewards_2N, shaping_2N = (np.array([own, [0] * len(own)]) for own in (group.rewards, group.shaping))
        advantages_N = self.estimator.preview(rewards_2N, mask=~np.isnan(rewards_2N), shaping=shaping_2N).advantages[0]
        shares = self.curriculum.shares(np.array([drawn[slot]]))
        self.learner.backward_ahead(slot, group, advantages_N if shares is None else advantages_N * shares)

    def state_dict(self) -> Row:
        selector = self.curriculum.state_dict() | {"estimator": self.estimator.state_dict()}
        longest = {"prompts": list(self.collector.longest), "tokens": list(self.collector.longest.values())}
        return {"selector": selector, "loss_scale": self.learner.passes.loss_scale, "longest": longest}

    def load_state_dict(self, state: Row) -> None:
        self.curriculum.load_state_dict(state["selector"])
        self.estimator.load_state_dict(state["selector"]["estimator"])
        self.learner.passes.loss_scale = state.get("loss_scale", self.learner.passes.loss_scale)
        if longest := state.get("longest"):
            self.collector.longest.update(zip(longest["prompts"], longest["tokens"], strict=True))


def _padded(rows: list[list[float]]) -> Floats:
    """With NaN, to the size of the largest group."""
    size = max(map(len, rows))
    return np.array([row + [np.nan] * (size - len(row)) for row in rows])
