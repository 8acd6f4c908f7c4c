"""Writing checkpoints, and the models that are made from them."""

import shutil
from typing import Any

import torch

from curverl import files
from curverl.engine.adapters import merged
from curverl.engine.engine import Engine
from curverl.engine.export import AdapterWriter, ModelWriter
from curverl.engine.fingerprint import check_base
from curverl.engine.loading import load_model
from curverl.engine.sources import pinned
from curverl.engine.team import Team
from curverl.runs.run import STATE, Run
from curverl.training.config import TrainConfig
from curverl.training.optimiser import FILES, Optimiser

_NOT_THE_MODEL = shutil.ignore_patterns(FILES, STATE, "checksums.json")


class Checkpoints:
    def __init__(
        self, config: TrainConfig, run: Run, engine: Engine, optimiser: Optimiser, team: Team, start: str, step: int
    ) -> None:
        """`start` is the model that the run began with, and `step` the checkpoint that it goes on from, or 0."""
        self.config, self.run, self.optimiser, self.team = config, run, optimiser, team
        self.tokenizer, self.start = engine.tokenizer, pinned(start)
        self.writer: AdapterWriter | ModelWriter | None = None

        def prepare() -> None:
            if config.lora_rank:
                self.writer = AdapterWriter.of(engine.model, self.tokenizer, start)
            else:
                source = str(run.at("checkpoints", step)) if step else start
                self.writer = ModelWriter.of(engine.model, self.tokenizer, source, config.trust_remote_code)

        team.lead(prepare)

    def save(self, step: int, state: dict[str, Any]) -> None:
        path = self.run.at("checkpoints", step)
        partial = files.partial_of(path)

        def write() -> None:
            with files.writing(path):
                partial.mkdir(parents=True, exist_ok=True)
                self.optimiser.save(partial)
                if self.writer:
                    self.writer.save(partial)

        def seal() -> None:
            with files.writing(path):
                self.run.seal_checkpoint(step, state, self.config.keep_checkpoints)

        try:
            self.team.each(write)
            self.team.lead(seal)
        finally:
            if self.team.leads:
                files.remove(partial)

    def restore(self, step: int) -> Any:
        """The optimiser's state, and the rest as a result. The weights were loaded with the model."""
        self.optimiser.load(self.run.at("checkpoints", step))
        return self.run.checkpoint_state(step)

    def keep_model(self, step: int) -> None:
        if self.writer:
            with files.replacing(self.run.at("models", step)) as partial:
                self.writer.save(partial)

    def export(self, step: int) -> None:
        """`model/`: whole, in fp32, with any adapter merged."""
        checkpoint = self.run.at("checkpoints", step)
        with files.replacing(self.run.path / "model") as partial:
            if self.config.lora_rank:
                trusted = self.config.trust_remote_code
                check_base(str(checkpoint), [self.start])
                model = merged(load_model(self.start, torch.float32, torch.device("cpu"), trusted), str(checkpoint))
                ModelWriter.of(model, self.tokenizer, self.start, trusted).save(partial)
            else:
                shutil.copytree(checkpoint, partial, ignore=_NOT_THE_MODEL)
        self.run.note(model_step=step)
