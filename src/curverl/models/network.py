"""A stock transformers model, seen as a body whose attention we supply and an output head."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, PreTrainedTokenizerBase

from curverl.ops import private
from curverl.ops.attention import Attention, Layer
from curverl.ops.head import soft_cap
from curverl.ops.linear import Products
from curverl.ops.native.products import fastest_products
from curverl.ops.transfer import upload

_ATTENTION_NAME = "curverl"


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module, scale, kwargs.get("softcap"), kwargs.get("sliding_window"))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    return kwargs["curverl_attention"](layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(_ATTENTION_NAME, _dispatch)


class Network:
    def __init__(
        self, policy: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype, is_fused: bool = False
    ) -> None:
        """`policy` may be a peft model around the stock one. `dtype` is that of the arithmetic, not of the weights."""
        self.policy, self.tokenizer, self.dtype, self.is_fused = policy, tokenizer, dtype, is_fused
        self.model = model = (policy.get_base_model() if hasattr(policy, "get_base_model") else policy).eval()
        self.device: torch.device = model.device
        self.config = model.config.get_text_config()
        self.head: nn.Linear = model.get_output_embeddings()
        self.vocabulary: int = self.head.weight.shape[0]
        self.logit_cap: float | None = getattr(self.config, "final_logit_softcapping", None)
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)

    @property
    def is_native(self) -> bool:
        """Whether it runs on our kernels for a CPU."""
        return self.is_fused and self.device.type == "cpu"

    def products(self) -> Products:
        return (fastest_products(self.dtype) if self.is_native else Products)(self.device, self.dtype)

    def computing_in(self, dtype: torch.dtype) -> "Network":
        return Network(self.policy, self.tokenizer, dtype, self.is_fused)

    def autocast(self) -> AbstractContextManager[object]:
        is_half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_half else None, enabled=is_half)

    def own_attention(self) -> AbstractContextManager[None]:
        """`hidden` works inside this block, and the stock forward pass outside it."""
        return private.attention_named(self.config, _ATTENTION_NAME)

    def hidden(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """From (batch, tokens) to the last hidden states, (batch, tokens, width)."""
        with self.autocast():
            output = self.model.base_model(
                input_ids=tokens, position_ids=positions, use_cache=False, curverl_attention=attention
            )
        hidden: Tensor = output.last_hidden_state
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            return soft_cap(self.head(hidden).float(), self.logit_cap)

    def stock_logprobs(
        self, prompt: Sequence[int], completion: Sequence[int], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """By the model's own forward pass: of the completion's tokens, and of every token in their places."""
        tokens = self.tensor([*prompt, *completion])
        with self.autocast():
            logits = self.model(input_ids=tokens[None, :-1], use_cache=False).logits
        logp_TV = (logits[0, len(prompt) - 1 :].float() / temperature).log_softmax(-1)
        return logp_TV.gather(1, tokens[len(prompt) :, None])[:, 0], logp_TV

    def tensor(self, values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return upload(torch.tensor(values, dtype=dtype, device="cpu"), self.device)
