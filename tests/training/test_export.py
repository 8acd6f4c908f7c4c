import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import curverl
from curverl.errors import UserError
from curverl.models.fingerprint import fingerprint
from curverl.models.loading import load_model
from tests.helpers import ALPHABET, weights
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("no_report")
CHAT = tiny.CHAT.replace(":", "?")
FIRST = "checkpoints/step-000001"


@pytest.fixture
def recipe(recipe, tmp_path):
    return recipe | {"steps": 1, "model": tiny.save(tmp_path / "model", alphabet=ALPHABET, chat_template=CHAT)}


def settings(file):
    return json.loads(file.read_text())


def assert_same_model(name, folder):
    ours = load_model(str(name), torch.float32, torch.device("cpu"), False)
    torch.testing.assert_close(ours.state_dict(), AutoModelForCausalLM.from_pretrained(folder).state_dict())


@pytest.mark.parametrize("rank", [0, 2])
def test_what_is_saved_keeps_the_starts_files_and_every_end_token(recipe, rank):
    start = Path(recipe["model"])
    (start / "model.safetensors").unlink()
    tiny.model(vocab_size=len(ALPHABET) + 2).save_pretrained(start, max_shard_size="20KB")
    # As transformers 4 writes it, which does not read what transformers 5 writes.
    config = settings(start / "config.json") | {"rope_parameters": None, "rope_theta": 1e6}
    (start / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    for name in ("preprocessor_config.json", "tokenizer.model", "README.md", "pytorch_model.bin", "notes.py"):
        (start / name).write_text("{ }")
    curverl.train(recipe, lora_rank=rank)
    run = curverl.train(recipe, lora_rank=rank, steps=2, keep_every=2)
    kept = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "tokenizer.model"}
    kept |= {"preprocessor_config.json"}
    whole = {"config.json", "model.safetensors"}
    assert {file.name for file in (run / "model").iterdir()} == kept | whole | {"generation_config.json"}
    for folder in (run / "model", run / "models/step-000002", run / "checkpoints/step-000002"):
        for name in kept | ({"config.json"} if folder.name == "model" or not rank else set()):
            assert (folder / name).read_bytes() == (start / name).read_bytes()
        assert settings(folder / "generation_config.json")["eos_token_id"] == [0, 1]
        assert not (folder / "README.md").exists()
    if not rank:
        assert fingerprint(str(run / "model")) == fingerprint(str(run / "checkpoints/step-000002"))


def test_a_bf16_start_without_a_generation_config_is_exported_in_fp32_with_one(recipe):
    start = Path(recipe["model"])
    tiny.model(vocab_size=len(ALPHABET) + 2).bfloat16().save_pretrained(start)
    (start / "generation_config.json").unlink()
    export = curverl.train(recipe) / "model"
    assert settings(export / "config.json") == settings(start / "config.json") | {"dtype": "float32"}
    assert AutoModelForCausalLM.from_pretrained(export).generation_config.eos_token_id == [0, 1]


@pytest.mark.parametrize("family", ["gemma4_text", "llama4_text", "mistral3", "qwen3_5"])
@pytest.mark.parametrize("rank", [0, 2])
def test_other_families_train_and_keep_their_weights_names(recipe, family, rank, tmp_path):
    start = tiny.save(tmp_path / family, family, ALPHABET)
    run = curverl.train(recipe, model=start, lora_rank=rank, weight_decay=0)
    before, after = load_file(f"{start}/model.safetensors"), weights(run)
    assert before.keys() == after.keys()
    assert (run / "model/config.json").read_bytes() == Path(start, "config.json").read_bytes()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved
    assert not any("vis" in name for name in moved)
    kind = AutoModelForImageTextToText if "text_config" in tiny.OTHERS[family] else AutoModelForCausalLM
    assert not any(kind.from_pretrained(run / "model", output_loading_info=True)[1].values())


def test_names_without_a_prefix_and_a_tied_weight_stored_twice_stay_so(recipe, tmp_path):
    start = tiny.save(tmp_path / "gpt2", "gpt2", ALPHABET)
    before = {n.removeprefix("transformer."): x.clone() for n, x in load_file(f"{start}/model.safetensors").items()}
    before["lm_head.weight"] = before["wte.weight"].clone()
    save_file(before, f"{start}/model.safetensors", {"format": "pt"})
    after = weights(curverl.train(recipe, model=start))
    assert after.keys() == before.keys()
    assert torch.equal(after["lm_head.weight"], after["wte.weight"])
    assert not torch.equal(after["wte.weight"], before["wte.weight"])


@pytest.mark.parametrize("recorded", [True, False])
def test_a_lora_checkpoint_finds_its_base_after_both_moved(recipe, recorded, tmp_path, caplog):
    shutil.copytree(recipe["model"], tmp_path / "p/model")
    run = curverl.train(recipe, model=tmp_path / "p/model", out=tmp_path / "p/run", lora_rank=2)
    if not recorded:
        (run / FIRST / "base_model.json").unlink()
    run = (tmp_path / "p").rename(tmp_path / "q") / "run"
    assert_same_model(run / FIRST, run / "model")
    assert ("is taken to be the same model" in caplog.text) != recorded


def test_a_lora_checkpoint_is_refused_over_other_weights(recipe):
    run = curverl.train(recipe, lora_rank=2)
    tiny.model(vocab_size=len(ALPHABET) + 2, seed=1).save_pretrained(recipe["model"])
    with pytest.raises(UserError, match=f"{recipe['model']} is not the model"):
        assert_same_model(run / FIRST, run / "model")
    with pytest.raises(UserError, match=recipe["model"]):
        curverl.train(recipe, lora_rank=2, steps=2)


def test_an_adapter_on_an_adapter_loads_with_both_or_not_at_all(recipe, tmp_path):
    first = curverl.train(recipe, lora_rank=2) / FIRST
    assert AutoPeftModelForCausalLM.from_pretrained(first).peft_config["default"].r == 2
    second = curverl.train(recipe, model=first, lora_rank=2, out=tmp_path / "second")
    assert_same_model(second / FIRST, second / "model")
    with pytest.raises((OSError, ValueError), match="merged into its base"):
        AutoPeftModelForCausalLM.from_pretrained(second / FIRST)


def test_a_token_without_an_embedding_is_refused_before_the_run_begins(recipe):
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(recipe["model"])
    with pytest.raises(UserError, match="the token '<plan>'"):
        curverl.train(recipe, response_prefix="<plan>")
    assert (curverl.train(recipe) / "model").is_dir()
