"""Models and tokenizers, from the hub or from folders."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from curverl.errors import UserError, describe
from curverl.models import adapters, sources
from curverl.models.fingerprint import BASE_RECORD, base_places, find_base
from curverl.models.sources import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG


@contextmanager
def loading(name: str, flag: str = "--model") -> Iterator[None]:
    """Turns whatever the libraries raise for the model `name` into a short error."""
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "`trust_remote_code=True`" in str(error):
            problem = "it brings its own code. Read that code, then allow it with --trust-remote-code"
        elif isinstance(error.__cause__ or error, GatedRepoError):
            problem = "it is gated. Accept its terms on the hub, then run `hf auth login`"
        elif Path(name).exists():
            problem = f"this folder does not hold a model that transformers can load ({describe(error)})"
        else:
            problem = (
                "no such folder, and it did not load from the hub; check the name, "
                f"the network and `hf auth login` ({describe(error)})"
            )
        raise UserError(f"{flag} {name}: {problem}") from None


def lineage(name: str) -> list[str]:
    """The model that holds the weights of `name`, and then each adapter on it, up to `name` itself."""
    _fetch_settings(name, set(), "--model")
    names = [name]
    while base := find_base(names[0], tuple(sources.folder_of(above).resolve() for above in names[1:])):
        names.insert(0, base)
    return names


def _fetch_settings(name: str, seen: set[str], role: str) -> None:
    """Download the few small files that say what a hub model is, and those of its base."""
    seen.add(name)
    repository, revision = sources.with_revision(name)

    def fetch(file: str, needed: bool = False) -> bool:
        with nullcontext() if needed else suppress(EntryNotFoundError):
            return bool(hf_hub_download(repository, file, revision=revision))
        return False

    if not Path(name).is_dir():
        with loading(name, role):
            if fetch(ADAPTER_CONFIG):
                fetch(BASE_RECORD)
                fetch(TOKENIZER_CONFIG)
            else:
                fetch(CONFIG, needed=True)
    for place in set(base_places(name)) - seen:
        _fetch_settings(place, seen, f"the adapter {name} needs its base")


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    repository, revision = sources.with_revision(name)
    with loading(name):
        return AutoConfig.from_pretrained(repository, revision=revision, trust_remote_code=trust_remote_code)


def tokenizer_source(names: list[str]) -> str:
    """The last of a lineage that has a tokenizer."""
    return next((name for name in names[:0:-1] if (sources.folder_of(name) / TOKENIZER_CONFIG).is_file()), names[0])


def load_tokenizer(name: str, trust_remote_code: bool) -> tuple[PreTrainedTokenizerBase, int | None]:
    """The tokenizer and the length of the model's context, without the weights."""
    names = lineage(name)
    config = load_config(names[0], trust_remote_code)
    repository, revision = sources.with_revision(tokenizer_source(names))
    with loading(name):
        # The model's type can decide the tokenizer's class, and an adapter's folder does not tell it.
        tokenizer = AutoTokenizer.from_pretrained(
            repository, revision=revision, config=config, trust_remote_code=trust_remote_code
        )
        return tokenizer, getattr(config.get_text_config(), "max_position_embeddings", None)


def load_model(name: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool) -> PreTrainedModel:
    """A stock transformers model, with any adapter merged into its base."""
    names = lineage(name)
    model = _load_weights(names[0], dtype, trust_remote_code)
    for parameter in model.parameters():
        # A mapped file's alignment would change the products' rounding between a run and its resume.
        parameter.data = parameter.data.to(device, copy=True)
    model.to(device)
    for adapter in filter(sources.is_adapter, names):
        model = adapters.merged(model, adapter)
    return model


def _load_weights(name: str, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    config = load_config(name, trust_remote_code)
    repository, revision = sources.with_revision(name)
    with loading(name), _without_adapter(repository) as source:
        # The default attention silently leaves the cap out.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if capped else {}
        return auto_class(name, config).from_pretrained(
            source, revision=revision, dtype=dtype, trust_remote_code=trust_remote_code, **options
        )


def auto_class(name: str, config: PreTrainedConfig) -> Any:
    if not config.is_encoder_decoder:
        brings_one = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        if brings_one or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise UserError(f"--model {name}: a {config.model_type} model is not supported; give a causal language model")


@contextmanager
def _without_adapter(name: str) -> Iterator[str]:
    """transformers would put an adapter that lies beside the weights on them, where it cannot be merged."""
    if not (Path(name) / ADAPTER_CONFIG).is_file():
        yield name
        return
    with TemporaryDirectory() as view:
        for file in Path(name).resolve().iterdir():
            if file.name != ADAPTER_CONFIG:
                (Path(view) / file.name).symlink_to(file)
        yield view
