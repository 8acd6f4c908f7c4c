"""The models of a run, ready to sample or to train."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from curverl.models import hardware
from curverl.models.adapters import load_adapter, new_adapter
from curverl.models.fingerprint import check_base
from curverl.models.loading import auto_class, load_config, load_model, loading
from curverl.models.network import Network
from curverl.models.settings import LoraSettings, ModelSettings


def frozen_network(name: str, settings: ModelSettings, tokenizer: PreTrainedTokenizerBase) -> Network:
    """The model `name`, held in the precision of the arithmetic."""
    dtype, device = hardware.DTYPES[settings.precision], hardware.choose_device(settings.device)
    return Network(load_model(name, dtype, device, settings.trust_remote_code).requires_grad_(False), tokenizer, dtype)


def trainable_network(
    start: str,
    checkpoint: str | None,
    settings: ModelSettings,
    lora: LoraSettings,
    tokenizer: PreTrainedTokenizerBase,
    seed: int,
) -> Network:
    """The policy of a run that began with `start`, as of `checkpoint`. What is trained is in fp32."""
    dtype, device = hardware.DTYPES[settings.precision], hardware.choose_device(settings.device)
    if not lora.lora_rank:
        model = load_model(checkpoint or start, torch.float32, device, settings.trust_remote_code)
        return Network(model.requires_grad_(), tokenizer, dtype)
    base = load_model(start, dtype, device, settings.trust_remote_code)
    if checkpoint:
        check_base(checkpoint, [start])
        return Network(load_adapter(base, checkpoint), tokenizer, dtype)
    return Network(
        new_adapter(base, start, lora.lora_rank, lora.lora_alpha or 2 * lora.lora_rank, seed), tokenizer, dtype
    )


def empty_policy(name: str, lora_rank: int, trust_remote_code: bool) -> PreTrainedModel:
    """A policy on the meta device, from the config alone. `name` is the first of a `lineage`."""
    config = load_config(name, trust_remote_code)
    with loading(name), torch.device("meta"):
        model = auto_class(name, config).from_config(config, trust_remote_code=trust_remote_code)
        return new_adapter(model, name, lora_rank, lora_rank, 0) if lora_rank else model.requires_grad_()
