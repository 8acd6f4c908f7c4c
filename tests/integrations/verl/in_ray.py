"""verl's real trainers and TransferQueue in a Ray actor, with only the GPU workers stood in for.

`test_plugin.py` runs this in a network namespace. The actor imports verl, and nothing of the plug-in.
"""

import socket
import sys
from pathlib import Path

import numpy as np
import ray
import torch

from curverl import Estimator
from tests.integrations.verl.recipe import compose


class Workers:
    def save_checkpoint(self, *_, **__):
        pass

    def load_checkpoint(self, *_, **__):
        pass


def trainer_for(folder, mode, *overrides):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from verl.trainer.ppo.v1 import get_trainer_cls

    apart = [
        "actor_rollout_ref.actor.ppo_mini_batch_size=64",
        "actor_rollout_ref.rollout.nnodes=1",
        "actor_rollout_ref.rollout.checkpoint_engine.backend=nccl",
    ]
    config = compose(
        f"trainer.default_local_dir={folder}",
        f"trainer.v1.trainer_mode={mode}",
        *overrides,
        *(apart if mode == "separate_async" else []),
    )
    trainer = get_trainer_cls(mode)(config=config)
    trainer.actor_rollout_wg, trainer.train_dataloader = Workers(), StatefulDataLoader(range(4))
    trainer._load_checkpoint()
    return trainer


def advantage_step(trainer, rewards, name, shaping):
    """Some sessions have two outputs, the first group has lost a rollout, and verl pads the batch."""
    import transfer_queue as tq
    from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
    from verl.utils.tensordict_utils import list_of_dict_to_tensordict

    places = [(g, s, o) for g, s in np.ndindex(rewards.shape) if (g, s) != (0, 0) for o in range(1 + (s % 3 == 0))][
        ::-1
    ]
    keys, rows = [f"{name}{g}_{s}_{o}" for g, s, o in places], []
    for g, s, _ in places:
        ones = torch.ones(2 + s, dtype=torch.long)
        scores = torch.cat([torch.zeros(1 + s), torch.tensor([float(rewards[g, s] + shaping[g, s])])])
        rows.append(
            {
                "uid": f"{name}{g}",
                "response_mask": ones,
                "rm_scores": scores,
                "extra_fields": {"reward_extra_info": {"acc": float(rewards[g, s])}},
                "responses": ones,
                "position_ids": ones,
                "rollout_log_probs": -ones.float(),
                "old_log_probs": -ones.float(),
            }
        )
    tags = [{"seq_len": 9, "prompt_len": 1, "response_len": 8}] * len(keys)
    tq.kv_batch_put(keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows), tags=tags)
    batch = upsample_batch_to_divisible_size(
        tq.KVBatchMeta(keys=keys, tags=tags, partition_id="train"), len(keys) + 20, 0
    )
    trainer._compute_advantage(batch, metrics := {})
    written = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=["advantages"])[
        "advantages"
    ].unbind()
    assert not any(row.any() for row in written[len(keys) :])
    return {place: float(row[-1]) for place, row in zip(places, written, strict=False)}, metrics


def check(folder, mode, rule):
    random, plain = np.random.default_rng(0), Estimator(rule, 2)
    overrides = f"algorithm.adv_estimator={rule}", "algorithm.curverl_pool_num=2"
    is_shaped = mode == "separate_async"
    overrides += ("+algorithm.curverl_correctness=acc",) * is_shaped
    shaping = is_shaped * random.normal(0, 0.1, (6, 8))
    trainer = trainer_for(folder, mode, *overrides)
    assert trainer.trainer_mode == mode
    mask = np.arange(48).reshape(6, 8) > 0
    for step in 1, 2, 3:
        parts = random.random((trainer.parameter_sync_step, 6, 8)) < random.random((trainer.parameter_sync_step, 6, 1))
        for trainer.local_trigger_step, rewards in enumerate(parts):
            found, metrics = advantage_step(
                trainer, rewards, f"{mode}-{rule}-{step}-{trainer.local_trigger_step}-", shaping
            )
            expected = plain.preview(rewards, mask=mask, shaping=shaping).advantages
            assert all(abs(value - expected[g, s]) < 1e-5 for (g, s, _), value in found.items()), (mode, step)
        plain.step(np.concatenate(parts), mask=np.tile(mask, (len(parts), 1)))
        counted = sum(value for key, value in metrics.items() if key.startswith("curverl/pass_rate_histogram/"))
        assert counted == (0 if rule == "grpo" else 6 * len(parts))
        assert any(key.startswith("curverl/weights/") for key in metrics) == (rule != "grpo")
        if step == 2:
            trainer.global_steps = step
            trainer._save_checkpoint()
            assert (folder / "global_step_2/curverl.json").exists() == (rule != "grpo")
            by_path = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}/global_step_2"]
            trainer = (
                trainer_for(folder, mode, *overrides)
                if mode == "sync"
                else trainer_for(folder / "new", mode, *overrides, *by_path)
            )
            assert trainer.global_steps == 2


@ray.remote(num_cpus=0)
class Driver:
    def run(self, folder):
        import transfer_queue as tq

        tq.init(
            compose(
                "transfer_queue.enable=true", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"
            ).transfer_queue
        )
        cases = {mode: (mode, "curverl") for mode in ("sync", "colocate_async", "separate_async")} | {
            "grpo": ("sync", "grpo")
        }
        for name, case in cases.items():
            check(folder / name, *case)
        tq.close()
        return list(cases)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start this only where there is no network"
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=200 << 20, _node_ip_address="127.0.0.1")
    print("checked:", ", ".join(ray.get(Driver.remote().run.remote(Path(sys.argv[1])))))
    ray.shutdown()
