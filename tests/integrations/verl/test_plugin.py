"""Against real verl, without Ray. Nothing here imports the plug-in: verl must find it."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.ray_trainer import compute_advantage

from curverl import Estimator
from curverl.advantages.rules import RULES
from tests.helpers import ROOT, loopback_only, read_lines, shared, write_lines
from tests.integrations.verl.recipe import compose
from tests.support import tiny


@pytest.fixture(autouse=True)
def fresh_windows():
    sys.modules["curverl.integrations.verl.advantages"]._without_trainer.clear()


def advantages(rewards, uids, algorithm, real=None):
    mask = torch.tensor([[1, 1, 0]]) * torch.tensor(real or [1] * len(rewards))[:, None]
    tensors = {
        "token_level_rewards": torch.tensor([[0, reward, 0] for reward in rewards], dtype=torch.float32),
        "response_mask": mask,
    }
    data = DataProto.from_dict(tensors, {"uid": np.array(uids, dtype=object)})
    result = compute_advantage(data, algorithm.adv_estimator, config=algorithm).batch["advantages"]
    assert torch.equal(result, result[:, :1] * mask)
    return result[:, 0].tolist()


def test_missing_rules_are_added_and_verls_own_are_left():
    ours = {name for name in RULES if "verl.trainer" not in core_algos.get_adv_estimator_fn(name).__module__}
    assert ours == RULES.keys() - {"grpo", "rloo"}


def test_called_alone_it_keeps_its_window_and_matches_the_reference_code(caplog):
    for case in read_lines(shared("cases/advantages.jsonl")):
        sys.modules["curverl.integrations.verl.advantages"]._without_trainer.clear()
        algorithm = compose(
            f"algorithm.adv_estimator={case['rule']}",
            f"+algorithm.curverl_pool_num={case.get('window', 10)}",
            name="ppo_trainer",
        ).algorithm
        for step in case["steps"]:
            assert advantages(step["rewards"], step["groups"], algorithm) == pytest.approx(step["advantages"], abs=1e-5)
    assert "does NOT save the window" in caplog.text


def test_padding_is_no_group_and_a_shrunken_group_is_one():
    rewards, uids = [1, 0, 0, 1, 0, *[0] * 9], [*"aaabb", *["pad7f"] * 9]
    expected = [*Estimator("curverl-plus").step(rewards[:5], uids[:5]), *[0] * 9]
    assert advantages(
        rewards, uids, compose("algorithm.adv_estimator=curverl_plus").algorithm, [1] * 5 + [0] * 9
    ) == pytest.approx(expected)


def test_options_and_a_users_rule_come_through_hydra(tmp_path):
    (tmp_path / "rules.py").write_text("def steep(p):\n    return p**-2\n")
    assert advantages([1, 0], ["a", "a"], compose(f"+algorithm.curverl_rule={tmp_path}/rules.py:steep").algorithm) == [
        2,
        -2,
    ]
    algorithm = compose("algorithm.adv_estimator=passk", "+algorithm.curverl_options.k=1").algorithm
    assert advantages([1, 0], ["a", "a"], algorithm) == [1, -1]


@pytest.mark.parametrize(
    ("override", "message"),
    [("algorithm.use_kl_in_reward=true", "use_kl_loss"), ("algorithm.gamma=1", r"curverl_options\.binarize=true")],
)
def test_rewards_outside_the_unit_interval_stop_with_the_fix(override, message):
    with pytest.raises(ValueError, match=message):
        advantages([1, -1], ["a", "a"], compose(override).algorithm)


@pytest.mark.parametrize(("grader", "scores"), [("math", [1, 0, 0]), ("math-verify", [1, 1, 0])])
def test_our_grader_works_from_the_reward_managers_threads(grader, scores):
    from verl.trainer.ppo.reward import load_reward_manager

    tokenizer = tiny.tokenizer()

    def response(text):
        ids = torch.tensor([tokenizer.encode(text)])
        columns = {"data_source": ["d"], "reward_model": [{"ground_truth": ["7", r"2\sqrt{2}"]}], "extra_info": [{}]}
        return DataProto.from_dict(
            {"responses": ids, "attention_mask": torch.ones_like(ids)}, {k: np.array(v) for k, v in columns.items()}
        )

    async def run():
        manager = load_reward_manager(
            compose(f"reward.custom_reward_function.reward_kwargs.grader={grader}"), tokenizer
        )
        return await asyncio.gather(
            *(manager.run_single(response(text)) for text in (r"\boxed{\sqrt{8}}", "It is 7.", r"\boxed{8}"))
        )

    assert [result["reward_score"] for result in asyncio.run(run())] == scores


def test_verls_dataset_reads_what_we_write(cli, tmp_path):
    from verl.utils.dataset.rl_dataset import RLHFDataset

    source = write_lines(
        tmp_path / "a.jsonl", [{"problem": "1 + 6?", "answer": "007"}, {"problem": "x" * 2000, "answer": "1"}]
    )
    assert cli("data", source, "--to-verl", tmp_path / "a.parquet").code == 0
    config = compose(f"+data.cache_dir={tmp_path}").data
    (row,) = RLHFDataset(str(tmp_path / "a.parquet"), tiny.tokenizer(chat_template=tiny.CHAT), config)
    assert row["raw_prompt"] == [
        {"role": "user", "content": "1 + 6?\nPlease reason step by step, and put your final answer within \\boxed{}."}
    ]
    assert row["reward_model"]["ground_truth"] == "007"


def test_a_users_grader_gets_the_row_through_verls_dataset_and_reward_manager(cli, tmp_path):
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn

    row = {"problem": "1 + 6?", "answer": {"sum": 7}, "level": 3}
    assert cli("data", write_lines(tmp_path / "a.jsonl", [row]), "--to-verl", tmp_path / "a.parquet").code == 0
    expected = (row["answer"], row, row["problem"])
    (tmp_path / "g.py").write_text(f"def r(completion, gold, row, problem): return (gold, row, problem) == {expected}")
    config = compose(
        f"+data.cache_dir={tmp_path}", f"reward.custom_reward_function.reward_kwargs.grader={tmp_path}/g.py:r"
    )
    tokenizer, ids = tiny.tokenizer(chat_template=tiny.CHAT), torch.tensor([[5]])
    batch = collate_fn([RLHFDataset(str(tmp_path / "a.parquet"), tokenizer, config.data)[0]])
    data = DataProto.from_single_dict(batch | {"responses": ids, "attention_mask": torch.ones_like(ids)})

    async def run():
        return await load_reward_manager(config, tokenizer).run_single(data)

    assert asyncio.run(run())["reward_score"] == 1


def test_one_setting_places_the_recipes_data_and_checkpoints(monkeypatch):
    monkeypatch.setenv("PWD", "/here")
    for overrides, folder in ([], "/here/"), (["workdir=/shared/run"], "/shared/run/"):
        config = compose(*overrides)
        paths = config.data.train_files, config.data.val_files, config.trainer.default_local_dir
        assert all(path.startswith(folder) for path in paths)


def test_each_variant_of_the_recipe_is_valid_and_the_papers():
    from verl.utils.config import validate_config

    variants = [
        [],
        ["algorithm.adv_estimator=grpo"],
        ["algorithm.adv_estimator=maxrl"],
        ["algorithm.curverl_pool_num=1"],
        ["algorithm.curverl_pool_num=50"],
    ]
    variants.append(["actor_rollout_ref.model.path=Qwen/Qwen3-4B-Base", "trainer.nnodes=2"])
    configs = [compose(*variant) for variant in variants]
    assert len({config.trainer.default_local_dir for config in configs}) == len(configs)
    assert (configs[0].actor_rollout_ref.model.path, configs[0].algorithm.curverl_pool_num) == (
        "Qwen/Qwen3-1.7B-Base",
        10,
    )
    for config in configs:
        validate_config(config, use_reference_policy=False, use_critic=False)
        data, actor, rollout = config.data, config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        assert (
            data.train_batch_size,
            actor.ppo_mini_batch_size,
            actor.ppo_epochs,
            rollout.n,
            config.trainer.total_training_steps,
        ) == (256, 256, 1, 8, 1000)
        assert config.trainer.total_epochs * 50_000 // 256 >= 1000
        assert (data.max_prompt_length, data.max_response_length, data.filter_overlong_prompts) == (1024, 4096, True)
        assert (actor.optim.lr, list(actor.optim.betas), actor.optim.weight_decay, actor.optim.clip_grad) == (
            1e-6,
            [0.9, 0.999],
            0.01,
            0.3,
        )
        assert (actor.use_kl_loss, actor.entropy_coeff, actor.loss_agg_mode, rollout.name) == (
            False,
            0,
            "token-mean",
            "vllm",
        )
        assert (rollout.temperature, rollout.val_kwargs.temperature, rollout.val_kwargs.top_p) == (1, 0.6, 0.95)


@pytest.mark.parametrize(
    ("plugins", "code", "message"),
    [("auto", 0, "supported; the plug-in loaded"), ("none", 1, "VERL_USE_EXTERNAL_PLUGINS")],
)
def test_doctor_says_whether_the_plug_in_loaded(cli, monkeypatch, plugins, code, message):
    monkeypatch.setenv("VERL_USE_EXTERNAL_PLUGINS", plugins)
    result = cli("doctor")
    assert (result.code, message in result.out) == (code, True)


def test_the_real_trainers_in_a_ray_actor(tmp_path):
    """Ray contacts outside addresses, so it runs where there are none."""
    isolated = loopback_only()
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
    }
    command = [*isolated, sys.executable, "-m", "tests.integrations.verl.in_ray", str(tmp_path)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    assert "checked: sync, colocate_async, separate_async, grpo" in result.stdout
