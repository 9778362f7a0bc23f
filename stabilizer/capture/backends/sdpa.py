"""``F.scaled_dot_product_attention``."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._torch import EXPORTED_SDPA
from ...distributed import is_dtensor
from ...records import AttentionCall
from ..errors import SPLIT_SEQUENCES, Unmeasurable
from ..tracing import axes
from ..tracing.axes import RowLayout
from ..tracing.chosen_masks import hide_padding
from ..tracing.origins import Origins, is_expanded_over_heads
from .arguments import UNCLEAR_HEAD_AXIS, require_dense
from .base import Arguments, Invocation, TorchFunctionBackend
from .temperature import Factors, scaled

_FUNCTIONS = frozenset({F.scaled_dot_product_attention, EXPORTED_SDPA})


class ScaledDotProductAttention(TorchFunctionBackend):
    """Takes any number of axes, so the heads are found from where q and k came from."""

    parameters = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

    def matches(self, function: Any) -> bool:
        return function in _FUNCTIONS

    def read(self, call: Invocation) -> AttentionCall:
        arguments, origins = call.arguments, call.origins
        arguments = arguments | {
            name: _local_heads(arguments.get(name)) for name in ("query", "key", "attn_mask")
        }
        query, key, mask = arguments["query"], arguments["key"], arguments["attn_mask"]
        require_dense(query, key)
        layout, causal = _row_layout(arguments, origins), bool(arguments.get("is_causal"))
        sequences, heads, queries = layout.sizes
        keys, mask_mod = key.shape[-2], None
        self_attention = queries == keys and mask is not None and origins.same_tokens(query, key)
        if mask is not None and hasattr(mask, "seq_len_kv"):  # a CausalBias, whose values mean nothing
            shift = keys - queries if mask.variant.name == "LOWER_RIGHT" else 0
            mask, mask_mod = None, lambda b, h, i, j: j <= i + shift
        if (causal or mask_mod) and layout.features[-1]:
            raise Unmeasurable(
                "its causal mask runs across several heads. Give the heads an axis of their own"
            )
        if mask is not None:
            given, mask = origins.chosen_masks.fixed_parts([mask]), layout.to_standard_axes(mask)
            if given is not None:
                mask = hide_padding(
                    mask,
                    given,
                    lambda x: layout.to_standard_axes(x.expand(*layout.shape, keys)),
                    self_attention,
                )
                self_attention = False
        scale = arguments.get("scale")
        return AttentionCall(
            query=layout.to_standard_axes(query).expand(sequences, heads, -1, -1),
            key=_standard_keys(key, layout).expand(sequences, -1, -1, -1),
            scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
            causal=causal,
            mask=mask,
            mask_mod=mask_mod,
            self_attention=self_attention,
        )

    def with_temperature(self, call: Invocation, factors: Factors) -> Invocation:
        return scale_queries(call, factors)


def scale_queries(call: Invocation, factors: Factors) -> Invocation:
    """Multiply each head's queries by its factor. The kernel's own scale is one number for all heads."""
    query = call.arguments["query"]
    require_dense(query)
    layout = _row_layout(call.arguments, call.origins)
    factor = factors(layout.heads)
    if factor is None:
        return call
    scaled_query = scaled(query, layout.broadcast_heads(factor).unsqueeze(-1))
    call.origins.record("mul", (query,), {}, scaled_query, None)  # still the same tokens and heads
    return call.replacing(query=scaled_query)


def _local_heads(tensor: Any) -> Any:
    """Return this rank's part of a DTensor [B, H, ...] that is split by sequences or by heads."""
    if not is_dtensor(tensor) or tensor.ndim != 4:
        return tensor
    if any(place.is_shard(2) for place in tensor.placements):
        raise Unmeasurable(SPLIT_SEQUENCES)
    whole = all(place.is_replicate() or getattr(place, "dim", None) in (0, 1) for place in tensor.placements)
    return tensor.to_local() if whole else tensor


def _row_layout(arguments: Arguments, origins: Origins) -> RowLayout:
    """Find which axes of the queries hold the sequences and the heads, or raise `Unmeasurable`."""
    query, key = arguments["query"], arguments["key"]
    ndim = max(query.ndim, key.ndim)
    ours, theirs = ((1,) * (ndim - x.ndim) + x.shape[:-2] for x in (query, key))
    shape = (*(m if n == 1 else n for n, m in zip(ours, theirs, strict=True)), query.shape[-2])
    labels = axes.einsum_labels("...qd,...kd->...q", query.ndim, key.ndim, ndim - 1)
    layout = origins.row_layout(query, key, labels, shape)
    usual = math.prod(shape[1:-2]) == 1 if ndim > 3 else ndim == 3 and arguments.get("enable_gqa")
    if layout is None and usual and not is_expanded_over_heads(query):
        return RowLayout(
            shape, axes.features_on_axis(-2, shape)
        )  # where the function's own documentation has them
    if (layout := layout or origins.assume_row_layout(query, shape)) is None:
        raise Unmeasurable(UNCLEAR_HEAD_AXIS)
    return layout


def _standard_keys(key: Tensor, layout: RowLayout) -> Tensor:
    """Return the keys as [B or 1, H / groups, S, D]."""
    shape, features = (*layout.shape[:-1], key.shape[-2]), (*layout.features[:-1], ())
    if key.ndim > 2 and key.shape[-3] not in (1, shape[-2]):  # grouped queries
        if features == axes.features_on_axis(-2, shape):
            shape = (*shape[:-2], *key.shape[-3:-1])
            features = axes.features_on_axis(-2, shape)
        else:
            key = key.repeat_interleave(shape[-2] // key.shape[-3], -3)
    return RowLayout(shape, features).to_standard_axes(key)
