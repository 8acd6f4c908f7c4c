"""What a resume keeps, what it may change, and where it starts."""

from curverl.errors import UserError
from curverl.problems.config import ColumnSettings
from curverl.problems.dataset import Dataset
from curverl.runs.run import Run
from curverl.training.config import TrainConfig

# These do not decide what is learnt, or are compared through the problems that they lead to.
_FREE = {
    "steps", "out", "save_every", "keep_checkpoints", "keep_every", "tracker", "device", "sample_budget",
    "train_budget", "trust_remote_code", "grader_workers", "grader_timeout", "data", *ColumnSettings.model_fields,
}  # fmt: skip


def with_stored_choices(config: TrainConfig, run: Run, device: str) -> TrainConfig:
    """What was chosen for the user stays as chosen. Budgets are chosen again on another kind of device."""
    stored = run.config() if run.has_begun else {}
    keys = ["precision", *(["sample_budget", "train_budget"] if stored.get("device", "").startswith(device) else [])]
    return config.model_copy(
        update={key: stored[key] for key in keys if key in stored and getattr(config, key) in (None, "auto")}
    )


def find_step(config: TrainConfig, run: Run, data: Dataset) -> int:
    if not run.has_begun:
        return 0
    before = TrainConfig.load(run.path / "config.toml").flat() | {"data": run.manifest().get("data")}
    now = {key: value for key, value in config.flat().items() if key not in _FREE and not key.startswith("eval.")}
    run.refuse_changes(before, now | {"data": data.fingerprint()})
    if (finished := run.manifest().get("model_step")) and not any(run.path.glob("checkpoints/step-*")):
        raise UserError(
            f"{run.path} finished at step {finished}, and its checkpoints are gone; "
            f"to train on, give --model {run.path} and another --out"
        )
    if (step := run.newest_intact()) > config.steps:
        raise UserError(f"{run.path} is already at step {step}; give --steps {step} or more, or another --out")
    return step
