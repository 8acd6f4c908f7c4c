"""The benchmarks that an evaluation's settings name."""

from contextlib import ExitStack, closing

from curverl.errors import UserError
from curverl.evaluation.settings import EvalConfig
from curverl.grading.registry import make_grader
from curverl.tasks.dataset_task import DatasetTask


def load_benchmarks(config: EvalConfig, graders: ExitStack, flags: str = "--") -> dict[str, DatasetTask]:
    """By name. Their graders close with `graders`, and `flags` is what the column flags start with."""
    benchmarks: dict[str, DatasetTask] = {}
    for settings in config.task_settings():
        grader = graders.enter_context(closing(make_grader(settings)))
        for source in [settings.eval_data or settings.data] if settings.name else config.data:
            task = DatasetTask.load(settings.model_copy(update={"data": source}), grader, "test", flags)
            if (name := settings.name or task.dataset.name) in benchmarks:
                raise UserError(
                    f"{flags}data: {source} and {benchmarks[name].source} are both named {name!r}; rename one"
                )
            benchmarks[name] = task
    return benchmarks
