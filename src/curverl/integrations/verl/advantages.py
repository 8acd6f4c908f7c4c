"""The function that verl calls for advantages, and the state that verl gives it no place for."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from curverl.advantages.estimator import Estimator, Preview
from curverl.advantages.rewards import Bools, Floats, Ints
from curverl.errors import UserError

log = logging.getLogger(__name__)


def estimator_arguments(rule: str, algorithm: Any) -> dict[str, Any]:
    """From verl's `algorithm` section."""

    def setting(key: str, default: Any) -> Any:
        value = algorithm.get(key) if hasattr(algorithm, "get") else getattr(algorithm, key, None)
        return default if value is None else value

    if setting("use_kl_in_reward", False):
        raise UserError(
            f"adv_estimator={rule} needs rewards in [0, 1], and the KL term moves them out; "
            "set algorithm.use_kl_in_reward=false and actor_rollout_ref.actor.use_kl_loss=true"
        )
    options = setting("curverl_options", {})
    if not isinstance(options, Mapping) or options.keys() & {"rule", "window"}:
        raise UserError("algorithm.curverl_options holds the rule's own options, as in +algorithm.curverl_options.k=3")
    return {"rule": setting("curverl_rule", rule), "window": setting("curverl_pool_num", 10), **options}


@dataclass
class Stepper:
    """An estimator whose step may come in parts. Every part sees the window as it was before the step."""

    estimator: Estimator
    keys: Sequence[str] | None = None  # of the next part's rows, where the trainer tells us
    correct: Floats | None = None  # of those rows; the rest of a row's score is then shaping
    ends_step: bool = True
    finished: Preview | None = None  # the last whole step
    _parts: list[tuple[Floats, list[Hashable], Bools, Floats]] = field(default_factory=list)

    def advantages(self, rewards: Floats, groups: list[Hashable], real: Bools) -> Floats:
        final = np.arange(len(rewards)) if self.keys is None else _final_rows(self.keys)
        counted = real & (final == np.arange(len(rewards)))
        rewards, shaping = (
            (rewards, np.zeros(len(rewards))) if self.correct is None else (self.correct, rewards - self.correct)
        )
        self._parts.append((rewards, groups, counted, shaping))
        try:
            if self.ends_step and len(self._parts) == 1:
                preview = self.finished = self.estimator.advance(rewards, groups, mask=counted, shaping=shaping)
            else:
                preview = self.estimator.preview(rewards, groups, mask=counted, shaping=shaping)
                if self.ends_step:
                    *whole, mask, terms = (np.concatenate(column) for column in zip(*self._parts, strict=True))
                    self.finished = self.estimator.advance(*whole, mask=mask, shaping=terms)
        finally:
            if self.ends_step:
                self._parts.clear()
        return np.asarray(preview.advantages[final])


def _final_rows(keys: Sequence[str]) -> Ints:
    """A key is `{uid}_{session}_{output}`. A session is one rollout, and its last output speaks for it."""
    sessions = [key.rpartition("_") for key in keys]
    in_order = sorted(range(len(keys)), key=lambda row: int(sessions[row][2]))
    last = {sessions[row][0]: row for row in in_order}
    return np.array([last[session] for session, _, _ in sessions], dtype=np.intp)


# Set by our trainer around its advantage step.
current: ContextVar[Stepper | None] = ContextVar("curverl_stepper", default=None)
_without_trainer: dict[str, Stepper] = {}


def _own_stepper(rule: str, config: Any) -> Stepper:
    arguments = estimator_arguments(rule, config)
    if hasattr(config, "get") and config.get("curverl_correctness"):
        raise UserError("only verl's v1 trainers hand over a reward's parts; remove algorithm.curverl_correctness")
    if (key := repr(sorted(arguments.items()))) not in _without_trainer:
        _without_trainer[key] = Stepper(Estimator(**arguments))
        if _without_trainer[key].estimator.window:
            log.warning(
                "curverl: this trainer does NOT save the window with its checkpoints, so a resume starts with an "
                "empty one. Each call counts as one step, and each row as one rollout. verl's own v1 trainers "
                "(trainer.use_v1=true) have none of these limits."
            )
    return _without_trainer[key]


@torch.no_grad()
def compute(
    rule: str,
    token_level_rewards: torch.Tensor,
    response_mask: torch.Tensor,
    index: Any = None,
    config: Any = None,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    if index is None:
        raise UserError(f"adv_estimator={rule} needs each row's uid, to know which rollouts share a prompt")
    groups = index.tolist() if hasattr(index, "tolist") else list(index)
    real = np.ones(len(groups), dtype=bool)
    if padding := [row for row, uid in enumerate(groups) if isinstance(uid, str) and uid.startswith("pad")]:
        real[padding] = response_mask[padding].any(-1).cpu().numpy()
    rewards = token_level_rewards.sum(-1)
    stepper = current.get() or _own_stepper(rule, config)
    try:
        advantages = stepper.advantages(rewards.double().cpu().numpy(), groups, real)
    except UserError as error:
        message = str(error).replace("binarize=True", "+algorithm.curverl_options.binarize=true")
        raise UserError(f"adv_estimator={rule}: {message}") from None
    by_token = rewards.float().new_tensor(advantages)[:, None] * response_mask
    return by_token, by_token
