"""Writing checkpoints, and the models that are made from them."""

import shutil
from dataclasses import dataclass
from typing import Any

import torch

from curverl import files, jsonl
from curverl.engine.engine import Engine
from curverl.engine.loading import load_model, save_model
from curverl.engine.team import Team
from curverl.runs.run import STATE, Run
from curverl.training.config import TrainConfig
from curverl.training.optimiser import FILES, Optimiser

_NOT_THE_MODEL = shutil.ignore_patterns(FILES, STATE, "checksums.json")


@dataclass(frozen=True)
class Checkpoints:
    config: TrainConfig
    run: Run
    engine: Engine
    optimiser: Optimiser
    team: Team

    def save(self, step: int, state: dict[str, Any]) -> None:
        path = self.run.at("checkpoints", step)
        partial = files.partial_of(path)

        def write() -> None:
            with files.writing(path):
                partial.mkdir(parents=True, exist_ok=True)
                self.optimiser.save(partial)
                if self.team.leads:
                    save_model(self.engine.model, self.engine.tokenizer, partial)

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
        return jsonl.read_json(self.run.at("checkpoints", step) / STATE)

    def keep_model(self, step: int) -> None:
        with files.replacing(self.run.at("models", step)) as partial:
            save_model(self.engine.model, self.engine.tokenizer, partial)

    def export(self, step: int) -> None:
        """`model/`: whole, in fp32, with any adapter merged."""
        checkpoint = self.run.at("checkpoints", step)
        with files.replacing(self.run.path / "model") as partial:
            if self.config.lora_rank:
                merged = load_model(str(checkpoint), torch.float32, torch.device("cpu"), self.config.trust_remote_code)
                save_model(merged, self.engine.tokenizer, partial)
            else:
                shutil.copytree(checkpoint, partial, ignore=_NOT_THE_MODEL)
        self.run.note(model_step=step)
