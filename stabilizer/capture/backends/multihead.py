"""``nn.MultiheadAttention``.

It reaches a function mode as one call whose insides cannot be seen. So q and k are projected again from its
arguments, and a temperature scales the rows of the query projection.
"""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...records import AttentionCall
from ..tracing.chosen_masks import hide_padding
from ..tracing.origins import same_values
from .arguments import require_dense
from .base import Arguments, Invocation, TorchFunctionBackend
from .temperature import Factors, scaled

# These have a fused inference path, which a function mode would turn off.
_FAST_FORWARDS = [
    cls.forward for cls in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
]


class MultiheadAttention(TorchFunctionBackend):
    """``F.multi_head_attention_forward``, which takes tokens [T, B, E] and the projections' weights."""

    parameters = tuple(inspect.signature(F.multi_head_attention_forward).parameters)

    def matches(self, function: Any) -> bool:
        return function is F.multi_head_attention_forward

    def has_fast_path(self, module: nn.Module) -> bool:
        if module.training or type(module).forward not in _FAST_FORWARDS:
            return False
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

    def read(self, call: Invocation) -> AttentionCall:
        arguments, origins = call.arguments, call.origins
        require_dense(arguments["query"], arguments["key"])
        heads = arguments["num_heads"]
        query, key = _project(arguments, 0), _project(arguments, 1)  # [B, H, T, D]
        sequences, _, queries, size = query.shape
        if arguments.get("static_k") is not None:
            key = arguments["static_k"].unflatten(0, (sequences, heads))
        given = key.shape[2]
        if arguments["bias_k"] is not None:
            extra = arguments["bias_k"].view(1, heads, 1, size).expand(sequences, -1, -1, -1)
            key = torch.cat([key, extra.to(key.dtype)], dim=2)
        if arguments["add_zero_attn"]:
            key = F.pad(key, (0, 0, 0, 1))

        pattern, padding = arguments.get("attn_mask"), arguments.get("key_padding_mask")
        # Only on this path does the layer trust the hint and drop the mask.
        causal = (
            bool(arguments.get("is_causal")) and padding is None and not arguments.get("need_weights", True)
        )
        masks = []
        if pattern is not None and not causal:
            masks.append(_additive(pattern).reshape(-1, heads if pattern.ndim == 3 else 1, queries, given))
        if padding is not None:
            masks.append(_additive(padding).reshape(sequences, 1, 1, given))
        mask = F.pad(sum(masks[1:], masks[0]), (0, key.shape[2] - given)) if masks else None
        self_attention = mask is not None and same_values(arguments["query"], arguments["key"])
        if (
            mask is not None
            and pattern is not None
            and origins.chosen_masks.fixed_parts([pattern]) is not None
        ):
            mask = hide_padding(mask, masks[-1:] if padding is not None else [], lambda x: x, self_attention)
            self_attention = False
        return AttentionCall(
            query=query,
            key=key,
            scale=1 / math.sqrt(size),
            causal=causal,
            mask=mask,
            self_attention=self_attention,
        )

    def with_temperature(self, call: Invocation, factors: Factors) -> Invocation:
        arguments = call.arguments
        factor = factors(arguments["num_heads"])
        if factor is None:
            return call
        width = arguments["query"].shape[-1]
        rows = F.pad(factor.repeat_interleave(width // len(factor)), (0, 2 * width), value=1.0)  # q, k, v
        changed = {}
        if arguments.get("use_separate_proj_weight"):
            changed["q_proj_weight"] = scaled(arguments["q_proj_weight"], rows[:width, None])
        else:
            changed["in_proj_weight"] = scaled(arguments["in_proj_weight"], rows[:, None])
        if arguments["in_proj_bias"] is not None:
            changed["in_proj_bias"] = scaled(arguments["in_proj_bias"], rows)
        return call.replacing(**changed)

    def with_zero_logits(self, call: Invocation) -> Invocation:
        """Zero the weights and biases of the queries and keys, since its inputs also make the values."""
        arguments = call.arguments
        changed = {}
        for name in ("q_proj_weight", "k_proj_weight", "bias_k"):
            if arguments.get(name) is not None:
                changed[name] = torch.zeros_like(arguments[name])
        for name in ("in_proj_weight", "in_proj_bias"):
            if arguments[name] is not None:
                query, key, value = arguments[name].chunk(3)
                changed[name] = torch.cat([torch.zeros_like(query), torch.zeros_like(key), value])
        return call.replacing(**changed)


def _project(arguments: Arguments, index: int) -> Tensor:
    """Compute the queries (index 0) or the keys (index 1), as [B, H, T, D]."""
    tokens = arguments[("query", "key")[index]]
    if arguments.get("use_separate_proj_weight"):
        weight = arguments[("q_proj_weight", "k_proj_weight")[index]]
    else:
        weight = arguments["in_proj_weight"].chunk(3)[index]
    bias = arguments["in_proj_bias"]
    # Views, or autocast would cache a copy made without gradients and hand it to the model.
    projected = F.linear(tokens[:], weight[:], None if bias is None else bias.chunk(3)[index])
    heads = arguments["num_heads"]
    return projected.view(len(tokens), -1, heads, len(weight) // heads).permute(1, 2, 0, 3)


def _additive(mask: Tensor) -> Tensor:
    """Turn a boolean mask, in which True means hidden, into one that is added to the logits."""
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask
