"""What a resume keeps, what it may change, and where it starts."""

import logging
import uuid

import psutil
import torch

from curverl import files, usercode
from curverl.errors import UserError
from curverl.jsonl import digest
from curverl.models.fingerprint import model_fingerprint
from curverl.runs.changes import Changes, code_of
from curverl.runs.run import Run
from curverl.tasks import dataset
from curverl.tasks.columns import lookup
from curverl.tasks.settings import TaskSettings
from curverl.tasks.task import Task
from curverl.training.settings import TrainConfig
from curverl.training.validation import shelve_outdated

log = logging.getLogger(__name__)

# These do not decide what is learnt, or are compared apart.
_FREE = {
    "steps", "out", "save_every", "keep_checkpoints", "keep_every", "tracker", "device", "sample_budget",
    "train_budget", "trust_remote_code", "model", "rule", "rule_options", "rollout_server", "rollout_folder", "tasks",
    "compile", *TaskSettings.model_fields,
}  # fmt: skip


def with_stored_choices(config: TrainConfig, run: Run, device: torch.device) -> TrainConfig:
    """What was chosen for the user stays as chosen, except for budgets on another device."""
    stored = run.config() if run.has_begun else {}
    is_same = stored.get("device", "").startswith(device.type) and run.manifest().get("device") in (
        None,
        _named(device),
    )
    keys = ["precision", *(["sample_budget", "train_budget"] if is_same else [])]
    return config.model_copy(
        update={key: stored[key] for key in keys if key in stored and getattr(config, key) in (None, "auto")}
    )


def _named(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB"


def _rule_code(config: TrainConfig) -> dict[str, str]:
    """The settings that may name a user's file."""
    options = {f"rule_options {key}": str(v) for key, v in config.rule_options.items() if usercode.is_reference(v)}
    return {"rule": config.rule} | options


def fingerprints_of(config: TrainConfig, task: Task) -> dict[str, str]:
    """Of the model, the code and the columns that a run depends on."""
    code = _rule_code(config) | {key: spec for own in config.task_settings() for key, spec in code_of(own).items()}
    found = {key: usercode.fingerprint(spec) for key, spec in code.items()}
    found |= task.fingerprints() | {"model": model_fingerprint(config.model)}
    if config.difficulty_column:
        found["difficulties"] = digest(lookup(problem.row, config.difficulty_column) for problem in task.problems)
    return found


def _check(config: TrainConfig, run: Run, task: Task, fingerprints: dict[str, str]) -> None:
    before, changes = run.settings(TrainConfig), Changes(run, fingerprints)
    code, code_before = _rule_code(config), _rule_code(before)
    now = {k: v for k, v in config.flat().items() if k not in _FREE and not k.startswith("eval.")}
    changes.settings(before.flat(), now)
    changes.settings(
        *(
            {"rule_options": {k: "FILE.py:NAME" if usercode.is_reference(v) else v for k, v in c.rule_options.items()}}
            for c in (before, config)
        )
    )
    changes.model(before.model, config.model, model_fingerprint)
    if not changes.is_read_otherwise(run.fact("data"), task, config, "train", config.instruction):
        changes.settings({"data": run.fact("data")}, {"data": dataset.fingerprint(task.problems)})
    changes.rows(task.source)
    edited = [spec for key, spec in code.items() if changes.is_edited(key, code_before.get(key, spec), spec)]
    edited += changes.tasks(before.task_settings(), config.task_settings(), is_training=True)
    changes.refuse()
    for spec in edited:
        log.warning("%s has changed since this run last used it, so later steps may be rewarded otherwise", spec)


def find_step(config: TrainConfig, run: Run, task: Task, fingerprints: dict[str, str]) -> int:
    """The step of the checkpoint to go on from, or 0. Refuses a run that was started with something else."""
    if not run.has_begun:
        return 0
    _check(config, run, task, fingerprints)
    if (finished := run.manifest().get("model_step")) and not any(run.path.glob("checkpoints/step-*")):
        raise UserError(
            f"{run.path} finished at step {finished}, and its checkpoints are gone; "
            f"to train on, give --model {run.path} and another --out"
        )
    if (step := run.newest_intact()) > config.steps:
        raise UserError(f"{run.path} is already at step {step}; give --steps {step} or more, or another --out")
    return step


def begin(
    config: TrainConfig,
    run: Run,
    step: int,
    task: Task,
    fingerprints: dict[str, str],
    prompts: int,
    device: torch.device,
) -> str:
    """Make the folder that of this step and these settings, and return the run's id."""
    data = dataset.fingerprint(task.problems)
    if not run.has_begun:
        stored = run.config() and (run.settings(TrainConfig), run.fact("fingerprints"), run.manifest().get("data"))
        if stored != (config, fingerprints, data):
            files.remove(run.path / "before")
    run.rewind(step)
    run_id = str(run.manifest().get("id") or uuid.uuid4().hex[:12])
    run.write_config(config)
    run.note(
        id=run_id,
        device=_named(device),
        data=data,
        fingerprints=fingerprints,
        dropped_prompts=len(task.problems) - prompts,
    )
    shelve_outdated(run, step, config.steps)
    log.info(
        "%s %s with %s on %d problems (%s, %s)", f"Resuming at step {step}:" if step else "Training",
        config.model, config.rule, prompts, config.device, config.precision,
    )  # fmt: skip
    return run_id
