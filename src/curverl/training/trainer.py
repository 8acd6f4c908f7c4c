"""The loop."""

import logging
from dataclasses import dataclass

import numpy as np

from curverl.engine.team import Team
from curverl.errors import RankDied, Stopped, UserError
from curverl.jsonl import Row
from curverl.progress import progress
from curverl.runs.run import Run
from curverl.training.checkpoints import Checkpoints
from curverl.training.config import TrainConfig
from curverl.training.evaluations import Evaluations
from curverl.training.groups import Collector, Group
from curverl.training.metrics import Stopwatch, kept_completions, step_row, why_no_gradient
from curverl.training.optimiser import Optimiser, learning_rate
from curverl.training.policy import Policy
from curverl.training.signals import Signals
from curverl.training.trackers import Trackers
from curverl.weighting.selection import Selector

log = logging.getLogger(__name__)

_IDLE_STEPS = 3  # without a gradient, before the first warning
_BROKEN_STEPS = 3  # with a non-finite gradient, before the run stops


@dataclass
class Trainer:
    config: TrainConfig
    run: Run
    team: Team
    selector: Selector
    collector: Collector
    policy: Policy
    optimiser: Optimiser
    checkpoints: Checkpoints
    evaluations: Evaluations | None
    trackers: Trackers
    step: int  # the last one finished

    def __post_init__(self) -> None:
        if self.step:
            self.selector.load_state_dict(self.checkpoints.restore(self.step)["selector"])
        self._saved, self._state = self.step, self.selector.state_dict()
        self._is_whole = True  # the weights, `_state` and the logs are all those of `step`
        self._idle = self._broken = 0
        self._signals = Signals(self.team)

    def train(self) -> None:
        if self.evaluations:
            self.evaluations.before(self.step)
        with self._signals.caught(), progress("Training", self.config.steps, self.step) as advance:
            try:
                while self.step < self.config.steps:
                    if self.evaluations:
                        self.evaluations.during(self.step)
                    row = self._train_step(self.step + 1)
                    advance(f"reward {row['reward'] or 0:.3f}, {row['useful_groups']:.0%} of groups with a gradient")
            except (Stopped, UserError) as error:
                if self._is_whole and not isinstance(error, RankDied):
                    self._save()
                raise
        self.team.lead(lambda: self.checkpoints.export(self.step))
        if self.evaluations:
            self.evaluations.after(self.step)

    def _train_step(self, step: int) -> Row:
        watch = Stopwatch()
        with watch.phase("sample"):
            groups = self.collector.collect(step)
        rewards_BN = np.array([group.rewards for group in groups])
        preview = self.selector.advance(np.array([group.number for group in groups]), rewards_BN, ~np.isnan(rewards_BN))
        with watch.phase("gradient"):
            gradient = self.policy.backward(groups, preview.advantages)
        with self._signals.held():
            with watch.phase("optimizer"):
                norm = self.optimiser.step(step)
            row = step_row(
                step,
                groups,
                preview,
                **vars(gradient),
                grad_norm=norm,
                lr=learning_rate(self.config, step),
                **watch.read(),
            )
            self._record(row, groups)
        self._check_health(groups)
        return row

    def _record(self, row: Row, groups: list[Group]) -> None:
        config, step = self.config, row["step"]
        self._is_whole = False
        self.team.lead(lambda: self.run.record(row, kept_completions(step, groups)))
        self.step, self._state = step, self.selector.state_dict()
        self.trackers.write(step, row)
        # Weights that gave no finite numbers may be ruined, and must not push out a good checkpoint.
        self._broken = self._broken + 1 if row["grad_norm"] is None or row["entropy"] is None else 0
        is_last = step == config.steps
        if self._broken and not (is_last and self._broken == 1 and row["entropy"] is not None):
            return
        if config.keep_every and step % config.keep_every == 0:
            self.team.lead(lambda: self.checkpoints.keep_model(step))
        if step // config.save_every > self._saved // config.save_every or is_last:
            self._save()
        self._is_whole = True

    def _save(self) -> None:
        if self.step > self._saved:
            self.checkpoints.save(self.step, {"selector": self._state})
            self._saved = self.step

    def _check_health(self, groups: list[Group]) -> None:
        self._idle = 0 if any(group.has_gradient for group in groups) else self._idle + 1
        if self._idle % 20 == _IDLE_STEPS:
            log.warning(
                "No group has had a gradient for %d steps: %s", self._idle, why_no_gradient(groups, self.config)
            )
        if self._broken:
            log.warning("Step %d: the gradient is not finite, so nothing is learnt from it", self.step)
        if self._broken >= _BROKEN_STEPS or (self.step == self.config.steps and not self._is_whole):
            kept = [str(self.run.at("checkpoints", step)) for step in self.run.steps_in("checkpoints")]
            raise UserError(
                f"the gradient was not finite for {self._broken} steps in a row, and none of them was saved. "
                f"Start again from {' or '.join([*kept, self.config.model][:2])} with a lower --lr, or with "
                "--precision fp32"
            )
