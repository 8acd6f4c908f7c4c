"""Our advantage step inside verl, against verl's own GRPO function. Run it in .venv-verl; it starts no Ray."""

import uuid
from functools import partial

import numpy as np
import torch
from verl import DataProto
from verl.trainer.ppo.ray_trainer import compute_advantage

from benchmarks.common import fastest

TOKENS = 1024

if __name__ == "__main__":
    for prompts, rollouts in (256, 8), (4096, 16):
        rewards = torch.zeros(prompts * rollouts, TOKENS)
        rewards[:, -1] = (torch.rand(prompts, rollouts) < torch.rand(prompts, 1)).flatten()
        uids = np.repeat(np.array([str(uuid.uuid4()) for _ in range(prompts)], dtype=object), rollouts)
        data = DataProto.from_dict(
            {"token_level_rewards": rewards, "response_mask": torch.ones_like(rewards, dtype=torch.long)}, {"uid": uids}
        )
        theirs, ours = (fastest(partial(compute_advantage, data, rule, config={}), 5) for rule in ("grpo", "curverl"))
        print(
            f"{prompts} x {rollouts}: verl's GRPO {1000 * theirs:.1f} ms, curverl {1000 * ours:.1f} ms: "
            f"{theirs / ours:.1f}x"
        )
