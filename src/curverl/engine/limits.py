"""What a model cannot do with a prompt, though its tokenizer and its context allow it."""

from collections.abc import Iterable, Sequence
from typing import Any

from curverl.engine.network import Network
from curverl.errors import UserError, excerpt


def refuse_unknown_tokens(prompts: Iterable[Sequence[int]], network: Network, tokenizer: Any) -> None:
    """Refuse a token that was added to the tokenizer alone."""
    known = min(network.vocabulary, len(network.model.get_input_embeddings().weight))
    if (token := max((max(prompt) for prompt in prompts), default=0)) >= known:
        raise UserError(
            f"a prompt holds the token {excerpt(tokenizer.convert_ids_to_tokens(token))} (id {token}), but the model "
            f"has embeddings for {known} tokens only. Take it out of the data, the chat template or "
            "--response-prefix, or resize the model's embeddings"
        )


def rope_switch(config: Any) -> int | None:
    """The length past which RoPE's frequencies change, for every position of every sequence in the batch."""
    lengths = []
    for layer in layer_configs(config):
        parameters = getattr(layer, "rope_parameters", None) or {}
        for rope in (parameters, *(inner for inner in parameters.values() if isinstance(inner, dict))):
            if rope.get("rope_type") == "longrope":
                lengths.append(rope.get("original_max_position_embeddings") or layer.max_position_embeddings)
            elif "dynamic" in str(rope.get("rope_type")):
                lengths.append(layer.max_position_embeddings)
    return min(lengths, default=None)


def layer_configs(config: Any) -> list[Any]:
    """A config for each layer. Where layers differ, the model's own refuses to give one value for all."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * int(config.num_hidden_layers)
