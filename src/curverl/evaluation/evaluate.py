"""`curverl eval`."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curverl import usercode
from curverl.engine.config import ModelSettings, located
from curverl.errors import UserError
from curverl.evaluation.config import EvalConfig
from curverl.grading.graders import Grader
from curverl.problems.config import PromptSettings
from curverl.runs.evaluation import Evaluation
from curverl.runs.run import Run

if TYPE_CHECKING:
    from curverl.engine.engine import Engine

log = logging.getLogger(__name__)

# A model from a run folder is asked and graded as it was in training, unless told otherwise.
_INHERITED = (*PromptSettings.model_fields, "max_new_tokens")


def evaluate(config: EvalConfig | Mapping[str, Any] | str | Path | None = None, /, **settings: Any) -> dict[str, Any]:
    """Do what `curverl eval` does, and return what it writes to `eval.json`.

    `config` is an `EvalConfig`, a mapping or a recipe's path. `settings` override it.
    """
    config = EvalConfig.load(config, **settings)
    if not config.data:
        raise UserError("--data is required, as a flag or as `data` in the recipe")
    folder, weights, step = Evaluation(Path(config.out)), located(config.model), None
    folder.check_free("evaluation")
    config = config.model_copy(update={"model": weights})
    if (run := Run(Path(weights))).kind == "run":
        path, step = run.newest_model()
        weights, trained = str(path), run.config()
        inherited = {key: trained[key] for key in _INHERITED if key in trained}
        if not usercode.is_reference(used := trained.get("grader", "math")):
            inherited["grader"] = used
        elif "grader" in config.model_fields_set:
            inherited["raw_gold"] = trained.get("raw_gold", False) and usercode.is_reference(config.grader)
        else:  # A folder never names the code that is run.
            log.warning("%s was trained with --grader %s, but is graded by math unless you name it", run.path, used)
        config = EvalConfig.load(inherited | config.model_dump(exclude_unset=True))

    from curverl.engine import hardware
    from curverl.engine.loading import load_tokenizer
    from curverl.engine.team import joined
    from curverl.evaluation.exam import Exam, load_benchmarks

    benchmarks = load_benchmarks(config, config.grader)
    device = hardware.choose_device(config.device)
    tokenizer, context = load_tokenizer(weights, config.trust_remote_code)
    with joined(device) as team, Grader(config) as grader:
        asked = config.precision if config.precision != "auto" else folder.config().get("precision", "auto")
        precision = team.lead(lambda: hardware.choose_precision(asked, device))
        exam = Exam.prepare(config.model_copy(update={"precision": precision}), benchmarks, tokenizer, context)
        return exam.sit(folder, step, cache(lambda: frozen_engine(weights, exam.config, tokenizer)), grader, team)


def frozen_engine(weights: str, settings: ModelSettings, tokenizer: Any) -> "Engine":
    from curverl.engine import hardware
    from curverl.engine.engine import Engine
    from curverl.engine.loading import load_model

    dtype, device = hardware.DTYPES[settings.precision], hardware.choose_device(settings.device)
    model = load_model(weights, dtype, device, settings.trust_remote_code).requires_grad_(False)
    return Engine(model, tokenizer, settings.precision, settings.sample_budget)
