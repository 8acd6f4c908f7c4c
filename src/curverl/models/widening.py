"""Running a 16-bit model in fp32, with no more than one layer's weights in fp32 at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel


@contextmanager
def widened(model: PreTrainedModel) -> Iterator[None]:
    """Inside this block the forward pass computes in fp32. It is for passes without a gradient."""
    blocks = [*_layers(model), model.get_output_embeddings()]
    inside = {module for block in blocks for module in block.modules()}
    with ExitStack() as stack:
        for block in blocks:
            _widen_while_running(block, stack)
        for module in (module for module in model.modules() if module not in inside):
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _, __, rows: rows.float()))
            else:
                _widen(module, stack)
        yield


def _layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module.children())
    return [layer for child in module.children() for layer in _layers(child)]


def _widen_while_running(block: nn.Module, stack: ExitStack) -> None:
    running = stack.enter_context(ExitStack())

    def enter(*_: object) -> None:
        for module in block.modules():
            _widen(module, running)

    stack.enter_context(block.register_forward_pre_hook(enter))
    stack.enter_context(block.register_forward_hook(lambda *_: running.close()))


def _widen(module: nn.Module, stack: ExitStack) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.dtype in (torch.bfloat16, torch.float16):
            stack.callback(setattr, module, name, parameter)
            setattr(module, name, nn.Parameter(parameter.detach().float(), requires_grad=False))
