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
from ..distributed import is_dtensor
from ..records import AttentionCall
from . import axes
from .axes import Fold
from .choices import hide_padding
from .origins import Origins, repeats

# Given a number of heads, returns what to multiply each head's logits by [heads], or None for no change.
Factors = Callable[[int], Tensor | None]
Arguments = dict[str, Any]

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
UNCLEAR = "it is unclear which axis holds its heads. Give the scores the axes [batch, heads, queries, keys]"
SPLIT_SEQUENCES = (
    "its sequences are split over ranks (context parallelism), so no rank sees all of the attention. To "
    "watch it, call stabilizer.measure on a forward pass without that split"
)


class Unmeasurable(Exception):
    """Attention that is seen but cannot be read. The message says why, and what to do."""


def read(arguments: Arguments, origins: Origins) -> AttentionCall:
    arguments = arguments | {name: _own_heads(arguments.get(name)) for name in ("query", "key", "attn_mask")}
    query, key, mask = arguments["query"], arguments["key"], arguments["attn_mask"]
    require_dense(query, key)
    fold, causal = _fold(arguments, origins), bool(arguments.get("is_causal"))
    sequences, heads, queries = fold.sizes
    keys, mask_mod = key.shape[-2], None
    self_attention = queries == keys and mask is not None and origins.same_tokens(query, key)
    if mask is not None and hasattr(mask, "seq_len_kv"):  # a CausalBias, whose values mean nothing
        shift = keys - queries if mask.variant.name == "LOWER_RIGHT" else 0
        mask, mask_mod = None, lambda b, h, i, j: j <= i + shift
    if (causal or mask_mod) and fold.features[-1]:
        raise Unmeasurable("its causal mask runs across several heads. Give the heads an axis of their own")
    if mask is not None:
        given, mask = origins.choices.given([mask]), fold.undo(mask)
        if given is not None:
            mask = hide_padding(mask, given, lambda x: fold.undo(x.expand(*fold.shape, keys)), self_attention)
            self_attention = False
    scale = arguments.get("scale")
    return AttentionCall(
        query=fold.undo(query).expand(sequences, heads, -1, -1),
        key=_keys(key, fold).expand(sequences, -1, -1, -1),
        scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
        causal=causal,
        mask=mask,
        mask_mod=mask_mod,
        self_attention=self_attention,
    )


def temper(arguments: Arguments, origins: Origins, factors: Factors) -> Arguments:
    query = arguments["query"]
    require_dense(query)
    fold = _fold(arguments, origins)
    factor = factors(fold.heads)
    if factor is None:
        return arguments
    tempered = scaled(query, fold.spread(factor).unsqueeze(-1))
    origins.record("mul", (query,), {}, tempered, None)  # still the same tokens and heads
    return {**arguments, "query": tempered}


def _own_heads(tensor: Any) -> Any:
    """Of a DTensor [B, H, ...] that is split by sequences or by heads, this rank's."""
    if not is_dtensor(tensor) or tensor.ndim != 4:
        return tensor
    if any(place.is_shard(2) for place in tensor.placements):
        raise Unmeasurable(SPLIT_SEQUENCES)
    whole = all(place.is_replicate() or getattr(place, "dim", None) in (0, 1) for place in tensor.placements)
    return tensor.to_local() if whole else tensor


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """The product, rounded once to the tensor's dtype."""
    precise = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor * factor.to(tensor.device, precise)).to(tensor.dtype)


def require_dense(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_nested:
            raise Unmeasurable("its input is a nested (jagged) tensor. Pad the batch and pass a mask")
        if is_dtensor(tensor):
            raise Unmeasurable(
                "its input is a DTensor. Hand the local q and k to stabilizer.observe_attention"
            )
        if is_func_transformed(tensor):
            raise Unmeasurable("it runs under a torch.func transform. Measure a plain forward pass")


def _fold(arguments: Arguments, origins: Origins) -> Fold:
    query, key = arguments["query"], arguments["key"]
    ndim = max(query.ndim, key.ndim)
    ours, theirs = ((1,) * (ndim - x.ndim) + x.shape[:-2] for x in (query, key))
    shape = (*(m if n == 1 else n for n, m in zip(ours, theirs, strict=True)), query.shape[-2])
    labels = axes.spelled_out("...qd,...kd->...q", query.ndim, key.ndim, ndim - 1)
    fold = origins.fold(query, key, labels, shape)
    usual = math.prod(shape[1:-2]) == 1 if ndim > 3 else ndim == 3 and arguments.get("enable_gqa")
    if fold is None and usual and not repeats(query):
        return Fold(shape, axes.only(-2, shape))  # where the function's own documentation has them
    if (fold := fold or origins.presume(query, shape)) is None:
        raise Unmeasurable(UNCLEAR)
    return fold


def _keys(key: Tensor, fold: Fold) -> Tensor:
    """[B or 1, H / groups, S, D]."""
    shape, features = (*fold.shape[:-1], key.shape[-2]), (*fold.features[:-1], ())
    if key.ndim > 2 and key.shape[-3] not in (1, shape[-2]):  # grouped queries
        if features == axes.only(-2, shape):
            shape = (*shape[:-2], *key.shape[-3:-1])
            features = axes.only(-2, shape)
        else:
            key = key.repeat_interleave(shape[-2] // key.shape[-3], -3)
    return Fold(shape, features).undo(key)
