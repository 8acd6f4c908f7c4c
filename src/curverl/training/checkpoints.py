"""Writing checkpoints, and the models that are made from them."""

import shutil

import torch

from curverl import files
from curverl.distributed import World
from curverl.jsonl import Row
from curverl.learner.optimiser import FILES, Optimiser
from curverl.models.adapters import merged
from curverl.models.export import AdapterWriter, ModelWriter
from curverl.models.fingerprint import check_base
from curverl.models.loading import load_model
from curverl.models.network import Network
from curverl.models.settings import ModelSettings
from curverl.models.sources import pinned
from curverl.runs.run import STATE, Run
from curverl.training import replay
from curverl.training.settings import CheckpointSettings

_NOT_THE_MODEL = shutil.ignore_patterns(FILES, replay.FILE, STATE, "checksums.json")


class Checkpoints:
    def __init__(
        self,
        settings: CheckpointSettings,
        model: ModelSettings,
        run: Run,
        network: Network,
        optimiser: Optimiser,
        world: World,
        start: str,
        step: int,
        store: replay.ReplayStore | None = None,
    ) -> None:
        """`start` is the model that the run began with, and `step` the checkpoint that it goes on from, or 0."""
        self.settings, self.run, self.optimiser, self.world, self.start = settings, run, optimiser, world, pinned(start)
        self.tokenizer, self.trusted, self.store = network.tokenizer, model.trust_remote_code, store
        self.writer: AdapterWriter | ModelWriter | None = None

        def prepare() -> None:
            if network.policy is not network.model:
                self.writer = AdapterWriter.of(network.policy, self.tokenizer, start)
            else:
                source = str(run.at("checkpoints", step)) if step else start
                self.writer = ModelWriter.of(network.policy, self.tokenizer, source, self.trusted)

        world.on_main(prepare)

    def save(self, step: int, state: Row) -> None:
        path = self.run.at("checkpoints", step)
        partial = files.partial_of(path)

        def write() -> None:
            with files.writing(path):
                partial.mkdir(parents=True, exist_ok=True)
                self.optimiser.save(partial)
                if self.writer:
                    self.writer.save(partial)
                if self.store is not None and self.world.is_main:
                    self.store.save(partial)

        def seal() -> None:
            with files.writing(path):
                self.run.seal_checkpoint(step, state, self.settings.keep_checkpoints)

        try:
            self.world.on_each(write)
            self.world.on_main(seal)
        finally:
            if self.world.is_main:
                files.remove(partial)

    def restore(self, step: int) -> Row:
        """The optimiser's state and the replay store, and the rest as a result. The weights came with the model."""
        self.optimiser.load(self.run.at("checkpoints", step))
        if self.store is not None:
            self.store.load(self.run.at("checkpoints", step))
        return self.run.checkpoint_state(step)

    def keep_model(self, step: int) -> None:
        if self.writer:
            with files.replacing(self.run.at("models", step)) as partial:
                self.writer.save(partial)

    def export(self, step: int) -> None:
        """`model/`: whole, in fp32, with any adapter merged."""
        checkpoint = self.run.at("checkpoints", step)
        with files.replacing(self.run.path / "model") as partial:
            if isinstance(self.writer, AdapterWriter):
                check_base(str(checkpoint), [self.start])
                model = merged(
                    load_model(self.start, torch.float32, torch.device("cpu"), self.trusted), str(checkpoint)
                )
                ModelWriter.of(model, self.tokenizer, self.start, self.trusted).save(partial)
            else:
                shutil.copytree(checkpoint, partial, ignore=_NOT_THE_MODEL)
        self.run.note(model_step=step)
