"""Small random models and a byte tokenizer, made without the network. The tests and the study use them too."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}a:{% "
    "endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": _SIZES,
    "qwen3": _SIZES | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "gemma2": _SIZES
    | {
        "head_dim": 8,
        "sliding_window": 6,
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 4,
    },
    "lfm2": _SIZES | {"layer_types": ["conv", "full_attention"]},
}


def tokenizer(alphabet=None, chat_template=None):
    """A token for each byte, or for each letter of `alphabet`. The end token also pads."""
    tokens = ["<end>", "<turn>", *(alphabet or sorted(pre_tokenizers.ByteLevel.alphabet()))]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.decoder = decoders.Fuse() if alphabet else decoders.ByteLevel()
    if not alphabet:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=["<turn>"],
        chat_template=chat_template,
    )


def model(family="llama", vocab_size=258, seed=0, **changes):
    tokens = {"vocab_size": vocab_size, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    config = AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager" if family == "gemma2" else None).eval()


def save(folder, family="llama", alphabet=None, chat_template=None, **changes):
    words = tokenizer(alphabet, chat_template)
    words.save_pretrained(folder)
    model(family, **{"vocab_size": len(words)} | changes).save_pretrained(folder)
    return str(folder)
