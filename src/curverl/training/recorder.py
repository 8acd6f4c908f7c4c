"""What follows each step: its logs, its checkpoint if one is due, and a look at the run's health."""

import logging
from collections.abc import Callable, Sequence

from curverl.errors import UserError
from curverl.jsonl import Row
from curverl.rollouts.groups import Group
from curverl.training.checkpoints import Checkpoints
from curverl.training.metrics import kept_completions
from curverl.training.trackers import Trackers

log = logging.getLogger(__name__)

_IDLE_STEPS = 3  # without a gradient, before the first warning
_BROKEN_STEPS = 3  # with a non-finite gradient, before the run stops


class Recorder:
    def __init__(
        self,
        checkpoints: Checkpoints,
        trackers: Trackers,
        step: int,
        last_step: int,
        why_idle: Callable[[Sequence[Group]], str],
    ) -> None:
        """`step` is the last one finished."""
        self.checkpoints, self.trackers, self.last_step, self._why_idle = checkpoints, trackers, last_step, why_idle
        self.step = self._saved = step
        self._state: Row = {}
        self._is_whole = True  # the weights, `_state` and the logs are all those of `step`, and sound
        self._idle = self._broken = 0

    def restore(self) -> Row:
        """Load the optimiser's state, and return the loop's."""
        return self.checkpoints.restore(self.step)

    def record(self, row: Row, groups: Sequence[Group], state: Row) -> None:
        checkpoints, step, settings = self.checkpoints, row["step"], self.checkpoints.settings
        self._is_whole = False
        checkpoints.world.on_main(lambda: checkpoints.run.record(row, kept_completions(step, groups)))
        self.step, self._state = step, state
        self.trackers.write(step, row)
        # Weights that gave no finite numbers may be ruined, and must not push out a good checkpoint.
        self._broken = self._broken + 1 if row["grad_norm"] is None or row["entropy"] is None else 0
        is_last = step == self.last_step
        if self._broken and not (is_last and self._broken == 1 and row["entropy"] is not None):
            return
        if settings.keep_every and step % settings.keep_every == 0:
            checkpoints.world.on_main(lambda: checkpoints.keep_model(step))
        if step // settings.save_every > self._saved // settings.save_every or is_last:
            self._save()
        self._is_whole = True

    def save_if_whole(self) -> None:
        if self._is_whole:
            self._save()

    def _save(self) -> None:
        if self.step > self._saved:
            self.checkpoints.save(self.step, self._state)
            self._saved = self.step

    def export(self) -> None:
        self.checkpoints.world.on_main(lambda: self.checkpoints.export(self.step))

    def check_health(self, groups: Sequence[Group]) -> None:
        """Warn of a run that learns nothing, and stop one that has diverged."""
        self._idle = 0 if any(group.has_gradient for group in groups) else self._idle + 1
        if self._idle % 20 == _IDLE_STEPS:
            log.warning("No group has had a gradient for %d steps: %s", self._idle, self._why_idle(groups))
        if self._broken:
            log.warning("Step %d: the gradient is not finite, so nothing is learnt from it", self.step)
        if self._broken >= _BROKEN_STEPS or (self.step == self.last_step and not self._is_whole):
            run = self.checkpoints.run
            kept = [str(run.at("checkpoints", step)) for step in run.steps_in("checkpoints")]
            raise UserError(
                f"the gradient was not finite for {self._broken} steps in a row, and none of them was saved. "
                f"Start again from {' or '.join([*kept, self.checkpoints.start][:2])} with a lower --lr, or with "
                "--precision fp32"
            )
