"""`curverl train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curverl import usercode
from curverl.engine.config import located
from curverl.problems import dataset
from curverl.problems.prompts import warn_of_format
from curverl.runs.run import Run
from curverl.training.config import TrainConfig, make_estimator


def train(config: TrainConfig | Mapping[str, Any] | str | Path | None = None, /, **settings: Any) -> Path:
    """Do what `curverl train` does, and return the run folder.

    `config` is a `TrainConfig`, a mapping or a recipe's path. `settings` override it.
    """
    config = TrainConfig.load(config, **settings)
    run, estimator = Run(Path(config.out)), make_estimator(config)
    run.check_free("run")
    custom = usercode.is_reference(config.grader)
    data = dataset.load(config.data, config, maths=not custom, keep_rows=custom or bool(config.difficulty_column))
    warn_of_format(data, config, config.grader)
    config = config.model_copy(update={"model": located(config.model), "data": located(config.data)})
    if config.device == "auto" and run.has_begun and run.config().get("device") == "cpu":
        config = config.model_copy(update={"device": "cpu"})

    # Imported late, so that a mistake in the settings or the data is reported at once.
    from curverl.report.page import write_report
    from curverl.training.assembly import assembled

    with assembled(config, data, estimator) as trainer:
        trainer.train()
        trainer.team.lead(lambda: write_report([run.path], run.path / "report.html"))
    return run.path
