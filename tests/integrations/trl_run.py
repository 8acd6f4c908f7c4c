"""Real TRL training on a tiny model. As a script, it is one rank of several."""

import json
import os
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig

from curverl.integrations.trl import CurveRLTrainer


def low_digit(completions, **_):
    return [None if text.startswith("9") else float(text[:1] in ("0", "1", "2", "3")) for text in completions]


class Recording(CurveRLTrainer):
    """Notes what is generated, and what then reaches the loss."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.generations, self.in_loss = [], []

    def _generate_and_score_completions(self, inputs):
        is_training, output = self.model.training, super()._generate_and_score_completions(inputs)
        if is_training:
            rewards = self._all_rewards[:, 0].view(-1, self.num_generations).tolist()
            self.generations.append(
                {"rewards": rewards, "own": output["advantages"].tolist(), "logged": list(self._logs["advantages"])}
            )
        return output

    def _compute_loss(self, model, inputs):
        self.in_loss += inputs["advantages"].tolist() if self.model.training else []
        return super()._compute_loss(model, inputs)


def make(model, folder, config=(), kind=Recording, reward=low_digit, **arguments):
    settings = {
        "use_cpu": True, "bf16": False, "activation_checkpointing": False, "per_device_train_batch_size": 16,
        "num_generations": 8, "max_completion_length": 3, "max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    data = Dataset.from_dict({"prompt": [f"What is {n}?" for n in range(64)], "answer": ["1"] * 64})
    return kind(
        model, reward, GRPOConfig(str(folder), **settings | dict(config)), data, data.select(range(2)), **arguments
    )


if __name__ == "__main__":
    trainer = make(sys.argv[1], sys.argv[2], {"ddp_backend": "gloo"})
    trainer.train()
    record = {"generations": trainer.generations, "state": trainer.estimator.state_dict()}
    (Path(sys.argv[2]) / f"rank{os.environ['RANK']}.json").write_text(json.dumps(record))
