"""Finding the blocks of a Hugging Face decoder, and reading the arguments they are called with.

Families name their parts differently, so the blocks are found by shape: a list in which each entry holds one
causal attention whose ``layer_idx`` is its place.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class DecoderStack:
    """The blocks of a decoder, and the attention in each."""

    decoder: PreTrainedModel  # calls the blocks
    blocks: nn.ModuleList
    attentions: list[nn.Module]  # one a block


def find_stack(model: nn.Module) -> DecoderStack:
    """Find the one list of blocks that each hold a causal self-attention, under any wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a Hugging Face model, got {type(model).__name__}. Pass the model itself.")
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    found = []
    for owner in owners:
        for blocks in owner.children():
            if isinstance(blocks, nn.ModuleList) and len(blocks):
                attentions = [_attention(block, index) for index, block in enumerate(blocks)]
                if None not in attentions:
                    found.append(DecoderStack(owner, blocks, [a for a in attentions if a is not None]))
    if len(found) != 1 or any(owner.config.is_encoder_decoder for owner in owners):
        raise ValueError(
            f"stabilizer.compress does not support {type(model).__name__}. It takes a decoder-only "
            "Hugging Face model with causal self-attention in every block, such as GPT-2, Llama or Qwen2."
        )
    return found[0]


def _attention(block: nn.Module, index: int) -> nn.Module | None:
    found = [
        module
        for module in block.modules()
        if getattr(module, "layer_idx", None) == index and getattr(module, "is_causal", False) is True
    ]
    return found[0] if len(found) == 1 else None


def arguments_by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to ``module``, all as keywords."""
    return dict(zip(_parameters(type(module).forward), args, strict=False)) | kwargs


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
