"""A run's way of drawing prompts, from its settings."""

import logging
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np

from curverl import files
from curverl.engine.embedding import embed, load_embedder
from curverl.engine.engine import Engine
from curverl.errors import UserError, excerpt
from curverl.problems.columns import lookup
from curverl.problems.prompts import Prompt
from curverl.runs import formats
from curverl.runs.run import Run
from curverl.training.config import TrainConfig
from curverl.weighting.groups import Floats
from curverl.weighting.kernel import Kernel

log = logging.getLogger(__name__)


def ease(config: TrainConfig, prompts: list[Prompt]) -> Floats | None:
    if config.difficulty_column is None:
        return None
    difficulties = []
    for prompt in prompts:
        cell = lookup(prompt.problem.row, config.difficulty_column)
        try:
            difficulties.append(float(Fraction(str(cell))))
        except (ValueError, ZeroDivisionError):
            raise UserError(
                f"{config.data}, row {prompt.problem.id}: --difficulty-column {config.difficulty_column} "
                f"holds {excerpt(cell)}; it must be a number in every row"
            ) from None
    return -np.array(difficulties)


def stored_kernel(config: TrainConfig, run: Run, step: int, engine: Engine, prompts: list[Prompt]) -> Kernel | None:
    """Made once, before the first step, since the policy's embeddings move."""
    if config.kernel is None:
        return None
    path = run.path / "kernel.npz"
    if not step or len(_read_kernel(path).anchors_PK) != len(prompts):
        log.info("Embedding %d problems", len(prompts))
        body, tokenizer = engine.network.model.base_model, engine.tokenizer
        if config.kernel != "policy":
            body, tokenizer = load_embedder(config.kernel, engine.network.device, config.trust_remote_code)
        kernel = Kernel.of_embeddings(embed(body, tokenizer, [prompt.problem.text for prompt in prompts]), config.seed)
        with files.replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **vars(kernel))
    return _read_kernel(path)


def _read_kernel(path: Path) -> Kernel:
    try:
        with np.load(path, allow_pickle=False) as stored:
            return Kernel(**formats.migrated("run", "kernel", dict(stored)))
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is missing or damaged; copy it from a one-step run with the same settings") from None
