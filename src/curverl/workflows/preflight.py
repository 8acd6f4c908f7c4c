"""Whether a run could start: its data, grader and tokenizer are loaded, but no weights, and nothing is written."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from curverl.errors import UserError
from curverl.grading.registry import make_grader
from curverl.models import hardware
from curverl.models.loading import load_tokenizer
from curverl.models.settings import located
from curverl.runs.run import weights_of
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.settings import TaskSettings
from curverl.tasks.tokenizing import fit_prompts
from curverl.training.settings import TrainConfig
from curverl.workflows.arms import Arm

# The settings that only loading can check.
_LOADED = {"model", "trust_remote_code", "device", "prompts", "max_new_tokens", "max_prompt_tokens"}


def check_arms(arms: Sequence[Arm]) -> None:
    """Refuse now what would stop a later run. What is the same in every arm is left to the first run."""
    distinct = {arm.config.model_dump_json(include={*_LOADED, *TaskSettings.model_fields}): arm for arm in arms}
    for arm in distinct.values() if len(distinct) > 1 else ():
        try:
            _check(arm.config)
        except UserError as error:
            raise UserError(f"--vary gives {arm.label}: {error}") from None


def _check(config: TrainConfig) -> None:
    hardware.choose_device(config.device)
    tokenizer, context = load_tokenizer(weights_of(located(config.model)), config.trust_remote_code)
    usable = -(config.holdout or 0)
    with ExitStack() as graders:
        for own in config.task_settings():
            task = DatasetTask.load(own, graders.enter_context(closing(make_grader(own))))
            usable += len(fit_prompts(task, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens)[0])
    if usable < config.prompts:
        raise UserError(f"there are {max(usable, 0)} usable problems, fewer than --prompts {config.prompts}; lower it")
