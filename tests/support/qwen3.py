"""The configs of three Qwen3 models, from their published sizes. There are no weights."""

from transformers import AutoConfig

# name: width, inner width, layers, query heads, whether the head is tied
_SIZES = {"1.7B": (2048, 6144, 28, 16, True), "4B": (2560, 9728, 36, 32, True), "8B": (4096, 12288, 36, 32, False)}


def save(folder, name):
    width, inner, layers, heads, tied = _SIZES[name]
    AutoConfig.for_model(
        "qwen3", hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=heads,
        num_key_value_heads=8, head_dim=128, vocab_size=151_936, max_position_embeddings=40_960,
        tie_word_embeddings=tied, dtype="bfloat16",
    ).save_pretrained(folder)  # fmt: skip
    return str(folder)
