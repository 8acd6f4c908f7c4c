"""A run's evaluations: before, every so often, and after."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

from curverl import files
from curverl.engine.engine import Engine
from curverl.engine.team import Team
from curverl.evaluation.evaluate import frozen_engine
from curverl.evaluation.exam import Exam
from curverl.grading.graders import Grader
from curverl.runs.evaluation import Evaluation
from curverl.runs.run import Run
from curverl.training.trackers import Trackers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluations:
    exam: Exam
    every: int | None
    run: Run
    start: str  # the weights that the run began with
    engine: Engine
    grader: Grader
    team: Team
    trackers: Trackers

    def before(self, step: int) -> None:
        """On a resume, whatever is missing needs the starting model again."""
        engine = cache(
            lambda: frozen_engine(self.start, self.exam.config, self.engine.tokenizer) if step else self.engine
        )
        self._sit(Evaluation(self.run.path / "before"), 0, engine)

    def during(self, step: int) -> None:
        if step and self.every and step % self.every == 0:
            self._sit(Evaluation(self.run.at("evals", step)), step, lambda: self.engine)

    def after(self, step: int) -> None:
        self._sit(Evaluation(self.run.path / "after"), step, lambda: self.engine)

    def _sit(self, folder: Evaluation, step: int, engine: Any) -> None:
        summary = self.exam.sit(folder, step, engine, self.grader, self.team)
        values = {name: figure["value"] for name, figure in summary.items() if name != "benchmarks"}
        self.trackers.write(step, values, "eval/")
        log.info("Step %d: pass@1 %.1f%%", step, 100 * values["pass@1"])


def shelve_outdated(run: Run, step: int, last_step: int) -> None:
    """When a finished run is to go on, its `after/` becomes one of the evaluations on the way."""
    # One of a step that was taken back is removed, since that step may now end otherwise.
    after = Evaluation(run.path / "after")
    evaluated = after.manifest().get("step")
    if evaluated is not None and (evaluated != last_step or evaluated > step):
        with files.writing(run.path):
            if evaluated <= step and not run.at("evals", evaluated).exists():
                run.at("evals", evaluated).parent.mkdir(exist_ok=True)
                after.path.rename(run.at("evals", evaluated))
            files.remove(after.path)
