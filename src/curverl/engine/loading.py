"""Models, adapters and tokenizers from the hub or from folders, and back to folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from curverl import jsonl
from curverl.engine.rollouts import Endings
from curverl.errors import UserError, describe


@contextmanager
def loading(name: str, flag: str = "--model") -> Iterator[None]:
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        text = str(error)
        if "trust_remote_code" in text:
            problem = "it brings its own code. Read that code, then allow it with --trust-remote-code"
        elif "gated" in text:
            problem = "it is gated. Accept its terms on the hub, then run `hf auth login`"
        elif Path(name).exists():
            problem = f"this folder does not hold a model that transformers can load ({describe(error)})"
        else:
            problem = (
                "no such folder, and it did not load from the hub; check the name, "
                f"the network and `hf auth login` ({describe(error)})"
            )
        raise UserError(f"{flag} {name}: {problem}") from None


def adapter_base(name: str) -> str | None:
    file = Path(name) / "adapter_config.json"
    return str(jsonl.read_json(file)["base_model_name_or_path"]) if file.exists() else None


def load_tokenizer(name: str, trust_remote_code: bool) -> tuple[Any, int | None]:
    """The tokenizer and the length of the model's context, without the weights."""
    with loading(name):
        if base := adapter_base(name):
            tokenizer, context = load_tokenizer(base, trust_remote_code)
            if not (Path(name) / "tokenizer_config.json").exists():
                return tokenizer, context
        else:
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            context = getattr(config.get_text_config(), "max_position_embeddings", None)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code), context


def load_model(name: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool) -> Any:
    """An adapter is merged into its base."""
    with loading(name):
        if base := adapter_base(name):
            return load_adapter(load_model(base, dtype, device, trust_remote_code), name).merge_and_unload()
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        # The default attention silently leaves the cap out.
        capped = (
            {"attn_implementation": "eager"}
            if getattr(config.get_text_config(), "attn_logit_softcapping", None)
            else {}
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=trust_remote_code, **capped)
    for parameter in model.parameters():
        # A mapped file's alignment would change the products' rounding between a run and its resume.
        parameter.data = parameter.data.to(device, copy=True)
    return model.to(device)


def load_adapter(model: Any, folder: str) -> Any:
    from peft import PeftModel

    with loading(folder):
        return PeftModel.from_pretrained(model, folder, is_trainable=True)


def new_adapter(model: Any, base: str, rank: int, alpha: float, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model

    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = LoraConfig(
        r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM", fan_in_fan_out=transposed
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = base
    return adapted


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    suggested = model.generation_config
    try:
        suggested.validate(strict=True)
    except ValueError:  # Published models often have settings that transformers loads but refuses to save.
        kept = ("bos_token_id", "eos_token_id", "stop_strings")
        model.generation_config = GenerationConfig(**{key: getattr(suggested, key) for key in kept})
    options = {"save_embedding_layers": False} if hasattr(model, "peft_config") else {}
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)


def find_endings(model: Any, tokenizer: Any) -> Endings:
    """Every way in which this model's family ends a response."""
    sources = (model.generation_config, model.config.get_text_config(), tokenizer)
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    tokens = {
        token for ids in declared for token in (ids if isinstance(ids, list | tuple) else [ids]) if token is not None
    }
    stops = model.generation_config.stop_strings or ()
    return Endings(
        tokenizer, frozenset(tokens | _end_of_turn(tokenizer)), (stops,) if isinstance(stops, str) else tuple(stops)
    )


def _end_of_turn(tokenizer: Any) -> set[int]:
    """The special token that the chat template puts after an answer. Base models often do not declare it."""
    if not tokenizer.chat_template:
        return set()
    answer = "The answer"
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]
    try:
        _, found, tail = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(answer)
    except TemplateError:  # It wants a system message, say, or no answer. The declared end tokens remain.
        return set()
    first = tokenizer.encode(tail.strip(), add_special_tokens=False)[:1] if found else []
    return {token for token in first if getattr(tokenizer.added_tokens_decoder.get(token), "special", False)}
