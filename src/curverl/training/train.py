"""`curverl train`."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from curverl import usercode
from curverl.errors import UserError
from curverl.grading.registry import make_grader
from curverl.models.settings import located
from curverl.runs.run import Run
from curverl.tasks import dataset
from curverl.tasks.dataset_task import DatasetTask
from curverl.tasks.settings import PromptSettings
from curverl.training.settings import TrainConfig, make_estimator


def train(config: TrainConfig | Mapping[str, Any] | str | Path | None = None, /, **settings: object) -> Path:
    """Do what `curverl train` does, and return the run folder.

    `config` is a `TrainConfig`, a mapping or a recipe's path. `settings` override it.
    """
    config = TrainConfig.load(config, **settings)
    run, estimator = Run(Path(config.out)), make_estimator(config)
    run.check_free("run")
    if "," in config.data and all(Path(name.strip()).exists() for name in config.data.split(",")):
        raise UserError("--data takes one source here; to use several files, put them in one folder")
    custom = usercode.is_reference(config.grader)
    data = dataset.load(config.data, config, maths=not custom, keep_rows=custom or bool(config.difficulty_column))
    config = config.model_copy(update={"model": located(config.model), "data": located(config.data)})
    if config.device == "auto" and run.has_begun and run.config().get("device") == "cpu":
        config = config.model_copy(update={"device": "cpu"})

    # Imported late, so that a mistake in the settings or the data is reported at once.
    from curverl.evaluation.evaluator import load_benchmarks
    from curverl.report.page import write_report
    from curverl.training.assembly import assembled

    with closing(make_grader(config)) as grader:
        asking = config.part(PromptSettings)
        task, benchmarks = DatasetTask(data, asking, grader), load_benchmarks(config.eval, asking, grader, "--eval-")
        dataset.warn_of_overlap(data, *(benchmark.dataset for benchmark in benchmarks.values()))
        with assembled(config, task, estimator, benchmarks) as trainer:
            trainer.train()
            trainer.learner.world.on_main(lambda: write_report([run.path], run.path / "report.html"))
    return run.path
