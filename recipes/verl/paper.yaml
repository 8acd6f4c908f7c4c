# The paper's training run for stock verl. Overrides make its variants:
#   actor_rollout_ref.model.path=Qwen/Qwen3-4B-Base    algorithm.adv_estimator=grpo|maxrl
#   algorithm.curverl_pool_num=1|50                    trainer.nnodes=N
hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_

# Holds data/ and checkpoints/. On a cluster, give workdir=/an/absolute/path that every node shares:
# verl fills this in on whichever node runs its driver.
workdir: ${oc.env:PWD,.}

algorithm:
  adv_estimator: curverl
  curverl_pool_num: 10
  use_kl_in_reward: false

data:
  train_files: ${workdir}/data/polaris.parquet
  val_files: ${workdir}/data/aime25.parquet
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 4096
  filter_overlong_prompts: true
  truncation: error

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B-Base
    use_remove_padding: true
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: ${data.train_batch_size} # one on-policy update a step
    ppo_epochs: 1
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 20480
    loss_agg_mode: token-mean
    use_kl_loss: false
    entropy_coeff: 0.0
    grad_clip: 0.3
    optim:
      lr: 1.0e-6
      betas: [0.9, 0.999]
      weight_decay: 0.01
      clip_grad: 0.3
      lr_scheduler_type: constant
      lr_warmup_steps_ratio: 0.0
  rollout:
    name: vllm
    n: 8
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.7
    val_kwargs:
      do_sample: true
      n: 32
      temperature: 0.6
      top_p: 0.95

critic:
  enable: false

reward:
  custom_reward_function:
    path: pkg://curverl.integrations.verl
    name: compute_score
    reward_kwargs:
      grader: math-verify

trainer:
  nnodes: 1
  n_gpus_per_node: 8
  total_training_steps: 1000
  save_freq: 100
  test_freq: 100
  logger: [console]
  project_name: curverl
  default_local_dir: ${workdir}/checkpoints/${trainer.project_name}/${trainer.experiment_name}
  # Each variant gets its own checkpoint folder, so that none resumes another.
  experiment_name: ${actor_rollout_ref.model.path}/${algorithm.adv_estimator}-window${algorithm.curverl_pool_num}
