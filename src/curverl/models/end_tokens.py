"""The tokens and texts at which a model's response ends."""

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every token with which this model's family ends a response."""
    sources = (model.generation_config, model.config.get_text_config(), tokenizer)
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    tokens = {
        token for ids in declared for token in (ids if isinstance(ids, list | tuple) else [ids]) if token is not None
    }
    return frozenset(tokens | _end_of_turn(tokenizer))


def closing_token(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The end token that the model is likeliest to write, if it has any."""
    return [*(_end_of_turn(tokenizer) or {tokenizer.eos_token_id} - {None})]


def stop_strings(model: PreTrainedModel) -> tuple[str, ...]:
    """Those of the model's generation config."""
    stops = model.generation_config.stop_strings or ()
    return (stops,) if isinstance(stops, str) else tuple(stops)


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> set[int]:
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
