"""A stock transformers model, seen as a body whose attention we supply and an output head."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_ATTENTION_NAME = "curverl"


@dataclass(frozen=True)
class Layer:
    """What a model tells its attention function. `module` tells the layers apart."""

    module: nn.Module
    scale: float
    softcap: float | None
    window: int | None


# (layer, query, key, value), each (batch, heads, tokens, size) -> (batch, tokens, heads, size)
Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module, scale, kwargs.get("softcap"), kwargs.get("sliding_window"))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    return kwargs["curverl_attention"](layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(_ATTENTION_NAME, _dispatch)


class Network:
    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the arithmetic, whatever the weights are stored in."""
        self.model = model.eval()
        self.dtype = dtype
        self.device: torch.device = model.device
        self.config = model.config.get_text_config()
        self.head: nn.Linear = model.get_output_embeddings()
        self.vocabulary: int = self.head.weight.shape[0]
        self.logit_cap: float | None = getattr(self.config, "final_logit_softcapping", None)
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """`hidden` works inside this block, and the stock forward pass outside it."""
        stock = self.config._attn_implementation
        self.config._attn_implementation = _ATTENTION_NAME
        try:
            yield
        finally:
            self.config._attn_implementation = stock

    def hidden(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        with self.autocast():
            output = self.model.base_model(
                input_ids=tokens, position_ids=positions, use_cache=False, curverl_attention=attention
            )
        hidden: Tensor = output.last_hidden_state
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            return self.cap(self.head(hidden).float())

    def cap(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def tensor(self, values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)
