"""``F.scaled_dot_product_attention``.

As for every kind of attention, ``read`` turns the arguments into an ``AttentionCall`` and ``temper`` returns
them with a temperature applied. That scales the queries, since the kernel's own scale is one number for all
heads.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import is_func_transformed
from ..records import AttentionCall
from .origins import Fold, Origins

# Given a number of heads, returns what to multiply each head's logits by [heads], or None for no change.
Factors = Callable[[int], Tensor | None]
Arguments = dict[str, Any]

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Unmeasurable(Exception):
    """Attention that is seen but cannot be read. The message says why, and what to do."""


def read(arguments: Arguments, origins: Origins) -> AttentionCall:
    query, key, mask = arguments["query"], arguments["key"], arguments.get("attn_mask")
    require_dense(query, key)
    square = query.shape[-2] == key.shape[-2]
    self_attention = square and mask is not None and origins.same_tokens(query, key)
    mask_mod = None
    if mask is not None and hasattr(mask, "seq_len_kv"):  # a CausalBias, whose values mean nothing
        shift = key.shape[-2] - query.shape[-2] if mask.variant.name == "LOWER_RIGHT" else 0
        mask, mask_mod = None, lambda b, h, i, j: j <= i + shift
    lead = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    if query.ndim == 3:
        fold = origins.fold(query, query.shape[1])
        query, key = (fold.undo(x.expand(len(query), -1, -1)) for x in (query, key))
        if mask is not None and mask.ndim == 3 and len(mask) > 1:
            mask = fold.undo(mask)
    scale = arguments.get("scale")
    return AttentionCall(
        query=_four_axes(query, lead),
        key=_four_axes(key, lead),
        scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
        causal=bool(arguments.get("is_causal")),
        mask=None if mask is None else _four_axes(mask, lead if len(lead) > 1 else ()),
        mask_mod=mask_mod,
        self_attention=self_attention,
    )


def temper(arguments: Arguments, origins: Origins, factors: Factors) -> Arguments:
    query = arguments["query"]
    require_dense(query)
    fold = origins.fold(query, query.shape[1]) if query.ndim == 3 else Fold()
    factor = factors(query.shape[-3] if query.ndim > 3 else fold.heads)
    if factor is None:
        return arguments
    if query.ndim == 3:
        factor = fold.spread(factor, len(query))
    tempered = scaled(query, factor.view(-1, 1, 1) if query.ndim > 2 else factor)
    origins.record(torch.mul, (query,), tempered, None)  # still the same tokens and heads
    return {**arguments, "query": tempered}


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """The product, rounded once to the tensor's dtype."""
    precise = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor * factor.to(tensor.device, precise)).to(tensor.dtype)


def require_dense(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_nested:
            raise Unmeasurable("its input is a nested (jagged) tensor. Pad the batch and pass a mask")
        if hasattr(tensor, "device_mesh"):
            raise Unmeasurable(
                "its input is a DTensor. Hand the local q and k to stabilizer.observe_attention"
            )
        if is_func_transformed(tensor):
            raise Unmeasurable("it runs under a torch.func transform. Measure a plain forward pass")


def _four_axes(tensor: Tensor, lead: tuple[int, ...]) -> Tensor:
    """[..., H, T, D] with the leading axes broadcast to ``lead`` and merged into one."""
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor.expand(*lead, *tensor.shape[-3:]).flatten(0, -4) if lead else tensor
