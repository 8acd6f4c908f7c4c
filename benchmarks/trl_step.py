"""One timed step of TRL's GRPOTrainer, after a short one to warm up."""

import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.coin import flip


def trl_step(model, chats, *, rollouts, new_tokens, precision, lora_rank=0, tokenizer=None):
    result = {}

    def reward(completions, completion_ids, **_):
        result["tokens"] = sum(map(len, completion_ids))
        return [float(flip(completion[0]["content"], "flip")) for completion in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trainer.generation_config.max_new_tokens = new_tokens if state.global_step else 4
            self.start = time.perf_counter()

        def on_step_end(self, args, state, control, **_):
            if model.device.type == "cuda":
                torch.cuda.synchronize()
            result["seconds"] = time.perf_counter() - self.start

    with tempfile.TemporaryDirectory() as folder:
        warm_up = [[{"role": "user", "content": "What is 2 + 3?"}]] * len(chats)
        trainer = GRPOTrainer(
            model,
            reward,
            GRPOConfig(
                folder,
                use_cpu=model.device.type == "cpu",
                bf16=precision == "bf16",
                activation_checkpointing=False,
                per_device_train_batch_size=8,
                gradient_accumulation_steps=len(chats) * rollouts // 8,
                num_generations=rollouts,
                max_completion_length=new_tokens,
                max_steps=2,
                learning_rate=1e-6,
                max_grad_norm=0.3,
                shuffle_dataset=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
            train_dataset=Dataset.from_dict({"prompt": warm_up + chats}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
            if lora_rank
            else None,
            callbacks=[Clock()],
        )
        trainer.train()
    return result
