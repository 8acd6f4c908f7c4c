"""A two-layer transformer that has been taught the built-in mazes for a short while."""

from itertools import islice

import torch

from curverl import files
from curverl.tasks.mazes import endless_mazes
from study.language import train_and_score
from study.protocol import Rung
from tests.support import tiny

_ALPHABET, _TEACHING_STEPS, _TAUGHT_TOGETHER = "#.SG\nUDLR", 300, 16


def teach(model, tokenizer, batches, lr):
    """Supervised steps on each maze's shortest walk."""
    adamw = torch.optim.AdamW(model.parameters(), lr)
    for rows in batches:
        texts = [f"{row['problem']}\n{row['answer']}{tokenizer.eos_token}" for row in rows]
        batch, start = tokenizer(texts, padding=True, return_tensors="pt"), len(rows[0]["problem"]) + 1
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        labels[:, :start] = -100
        model(batch["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adamw.step()
        adamw.zero_grad()


def prepare(folder):
    if (folder / "start").exists():
        return
    tokenizer, lessons = tiny.tokenizer(_ALPHABET), endless_mazes("maze", 1)
    sizes = {"hidden_size": 48, "intermediate_size": 128, "num_key_value_heads": 4, "initializer_range": 0.1}
    model = tiny.model(vocab_size=len(tokenizer), **sizes)
    teach(model, tokenizer, (list(islice(lessons, _TAUGHT_TOGETHER)) for _ in range(_TEACHING_STEPS)), 3e-3)
    folder.mkdir(parents=True, exist_ok=True)
    with files.replacing(folder / "start") as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def run(folder, scratch, settings, split):
    asking = {"model": folder / "start", "stop": [], "max_new_tokens": 16, "precision": "fp32"}
    evaluation = {"data": f"maze-{split}", "limit": 512, "temperature": 1, "top_p": 1}
    return train_and_score(scratch, asking, settings | {"data": "maze", "prompts": 32}, evaluation)


_VARIANTS = {
    "MaxRL": {"rule": "maxrl"},
    "CurveRL with replay": {"rule": "curverl", "replay": True},
    "MaxRL with replay": {"rule": "maxrl", "replay": True},
}
RUNG = Rung(_VARIANTS, (1e-3,), range(100, 101), range(2), 1200, prepare, run)
