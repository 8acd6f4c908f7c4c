import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from curverl.errors import UserError
from curverl.models import fingerprint as module
from curverl.models.fingerprint import fingerprint
from tests.support import tiny


@pytest.fixture
def folder(tmp_path):
    return Path(tiny.save(tmp_path / "start" / "base", chat_template=tiny.CHAT))


def test_a_fingerprint_needs_neither_torch_nor_transformers(folder):
    code = (
        "import sys; from curverl.models.fingerprint import fingerprint; print(fingerprint(sys.argv[1]));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).strip() == fingerprint(str(folder))


def test_place_and_stray_files_do_not_count(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    for name in ("README.md", "state.json", "checksums.json", "optimiser-0.safetensors", "g.py", "pytorch_model.bin"):
        (copy / name).write_text("{}")
    assert fingerprint(str(copy)) == fingerprint(str(folder))


def test_each_file_that_decides_behaviour_counts(folder):
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "network.Net"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "network.py").write_text("from .layers import Layer\n")
    (folder / "layers.py").write_text("Layer = None\n")
    seen, names = {fingerprint(str(folder))}, list(folder.iterdir())
    for file in names:
        file.write_bytes(file.read_bytes() + b"\n")
        seen.add(fingerprint(str(folder)))
    assert len(seen) == len(names) + 1


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_change_to_any_one_tensor_of_a_large_file_is_seen(folder, name, monkeypatch):
    monkeypatch.setattr(module, "_WHOLE_BYTES", 50_000)
    monkeypatch.setattr(module, "_SAMPLE_BYTES", 8)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    seen = set()
    for tensor in tensors.values():
        tensor.view(-1)[tensor.numel() // 3 : tensor.numel() // 2] += 1
        (torch.save if name.endswith("bin") else save_file)(tensors, folder / name)
        seen.add(fingerprint(str(folder)))
    assert len(seen) == len(tensors)


def test_an_adapter_is_known_with_its_base_wherever_both_move(folder, tmp_path):
    adapter = folder.parent / "runs" / "adapter"
    adapter.mkdir(parents=True)
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    before = fingerprint(str(adapter))
    moved = folder.parent.rename(tmp_path / "moved")
    assert fingerprint(str(moved / "runs" / "adapter")) == before
    tiny.model(seed=1).save_pretrained(moved / "base")
    assert fingerprint(str(moved / "runs" / "adapter")) != before


def test_a_hub_model_is_known_before_its_weights_arrive(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, seen = tmp_path / "models--lab--tiny", []
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "refs" / "main").write_text(commit)
        shutil.copytree(folder, repository / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors"))
        seen.append(fingerprint("lab/tiny"))
        shutil.copy(folder / "model.safetensors", repository / "snapshots" / commit)
        assert fingerprint("lab/tiny") == seen[-1]
    assert seen[0] != seen[1]
    with pytest.raises(UserError, match="lab/other is neither a folder"):
        fingerprint("lab/other")
