"""TransformerEngine's ``DotProductAttention``, and Megatron's subclass of it.

Its cuDNN kernels are not torch operators, so the call is read from the module's arguments and settings, by
the rules that its forward applies to them. TransformerEngine is never imported.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from ...records import AttentionCall, checked_mask
from ..errors import Unmeasurable
from .arguments import (
    HAND_OVER_ADVICE,
    Offsets,
    causal_and_window,
    is_in_use,
    is_same_view,
    require_dense,
    to_packings,
)
from .base import Arguments, Backend, Invocation

_PACKING_ARGUMENTS = (
    "qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q "
    "max_seqlen_kv"
)
_KNOWN_ARGUMENTS = (
    f"{_PACKING_ARGUMENTS} query_layer key_layer value_layer qkv_layer kv_layer qkv_interleave_dim "
    "attention_mask attn_mask_type window_size bottom_right_diagonal core_attention_bias_type "
    "core_attention_bias alibi_slopes checkpoint_core_attention fast_zero_fill pad_between_seqs "
    "fp8_output bf16_backward num_splits"
)
_TO_BHTD = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3), "thd": (0, 2, 1, 3)}


class TransformerEngine(Backend):
    """Reads the module's call, and stays out of its forward."""

    def matches_module(self, module: nn.Module) -> bool:
        return any(
            _is_class(cls, "transformer_engine", "DotProductAttention") for cls in type(module).__mro__
        )

    def count_heads(self, call: Invocation) -> int:
        return int(call.function.num_attention_heads // call.function.tp_size)

    def read(self, call: Invocation) -> AttentionCall:
        module = call.function
        given = _arguments(module, call.args, call.kwargs)
        if unknown := [
            name for name, value in given.items() if name not in _KNOWN_ARGUMENTS.split() and is_in_use(value)
        ]:
            raise Unmeasurable(
                f"it is given {' and '.join(unknown)}, which is not supported. {HAND_OVER_ADVICE}"
            )
        group = module.cp_group
        if group is not None and (isinstance(group, list) or group.size() > 1):
            raise Unmeasurable("context parallelism spreads its keys over ranks. Measure a run without it")
        query, key = _query_and_key(given)
        quantized = type(query).__module__.startswith("transformer_engine.")
        if quantized or (getattr(module, "fp8", False) and module.fp8_meta["recipe"].fp8_dpa):
            raise Unmeasurable(f"its kernel runs in FP8. {HAND_OVER_ADVICE}")
        require_dense(query, key)

        def setting(name: str) -> Any:
            return given.get(name, getattr(module, name, None))

        layout, kind = setting("qkv_format"), setting("attn_mask_type")
        query, key = ((x[None] if layout == "thd" else x).permute(_TO_BHTD[layout]) for x in (query, key))
        causal, scale = "causal" in kind, module.unfused_attention.softmax_scale
        sides = tuple(setting("window_size") or (-1, -1))
        if sides == (-1, 0):  # what a module made as causal holds, even for a call that is not
            sides = (-1, -1)
        sinks = getattr(module, "softmax_offset", None)
        fields = causal_and_window(causal, *sides) | _bias_fields(given, query, scale)
        hidden = _mask_fields(given, kind, layout, query, key)
        if "mask_mod" in hidden and (causal or sides != (-1, -1) or "slopes" in fields):
            raise Unmeasurable(
                "its padding masks leave the diagonal unclear. Pass it cu_seqlens_q and cu_seqlens_kv instead"
            )
        if "mask" in fields and "packing" in hidden:
            raise Unmeasurable(f"it adds a bias to packed sequences. {HAND_OVER_ADVICE}")
        if "mask" in fields and "mask" in hidden:
            hidden["mask"] = fields["mask"].where(hidden["mask"], -math.inf)
        fields |= hidden
        fields["mask"] = checked_mask(fields.get("mask"), query, key)
        same_tokens = module.attention_type == "self" and query.shape[2] == key.shape[2]
        return AttentionCall(
            query=query,
            key=key,
            scale=scale,
            from_end="bottom_right" in kind if causal else setting("bottom_right_diagonal") is not False,
            sinks=None if sinks is None else sinks.flatten(),
            self_attention=same_tokens and "mask_mod" not in fields,
            **fields,
        )


def _is_class(cls: type, package: str, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.partition(".")[0] == package


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return what reaches TransformerEngine's own forward, by name, without the arguments that are None."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    given = dict(inspect.signature(vars(owner)["forward"]).bind(module, *args, **kwargs).arguments)
    del given[next(iter(given))]  # self
    if _is_class(owner, "megatron", "TEDotProductAttention"):
        packed, bias = given.pop("packed_seq_params", None), given.pop("attention_bias", None)
        given |= {f"{name}_layer": given.pop(name) for name in ("query", "key", "value")}
        given |= {name: getattr(packed, name, None) for name in (*_PACKING_ARGUMENTS.split(), "cp_group")}
        given["attn_mask_type"] = given["attn_mask_type"].name
        if bias is not None:
            given |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    elif not _is_class(owner, "transformer_engine", "DotProductAttention"):
        raise Unmeasurable(
            f"{owner.__name__} has its own forward around TransformerEngine's. {HAND_OVER_ADVICE}"
        )
    return {name: value for name, value in given.items() if value is not None}


def _query_and_key(given: Arguments) -> tuple[Tensor, Tensor]:
    axis = given.get("qkv_interleave_dim", -3)
    if "qkv_layer" in given:
        return given["qkv_layer"].select(axis, 0), given["qkv_layer"].select(axis, 1)
    key = given["kv_layer"].select(axis, 0) if "kv_layer" in given else given["key_layer"]
    return given["query_layer"], key


def _bias_fields(given: Arguments, query: Tensor, scale: float) -> Arguments:
    """Return the field ``slopes``, an additive ``mask``, or nothing."""
    kind, heads = given.get("core_attention_bias_type", "no_bias"), query.shape[1]
    if kind == "alibi":
        slopes = (
            given["alibi_slopes"] if "alibi_slopes" in given else _default_alibi_slopes(heads, query.device)
        )
        return {"slopes": slopes.reshape(-1, heads)}
    if kind == "no_bias":
        return {}
    bias = given["core_attention_bias"]
    return {"mask": bias.float() * scale if kind == "pre_scale_bias" else bias}


def _default_alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Return [heads]: a geometric series down to 2⁻⁸. Heads beyond a power of two fall between its terms."""
    power = 2 ** (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, device=device)
    return torch.exp2(steps.where(steps <= power, steps - power - 0.5) * (-8 / power))


def _mask_fields(given: Arguments, kind: str, layout: str, query: Tensor, key: Tensor) -> Arguments:
    """Return the fields that hide padding or keys. TransformerEngine's masks are True where hidden."""
    if layout == "thd":
        queries, keys = (
            Offsets(
                given[f"cu_seqlens_{n}"],
                given.get(f"max_seqlen_{n}"),
                x.shape[2],
                given.get(f"cu_seqlens_{n}_padded"),
            )
            for n, x in (("q", query), ("kv", key))
        )
        return {"packing": to_packings(queries, keys)}
    if "padding" in kind and "cu_seqlens_q" in given:
        first, second = given["cu_seqlens_q"], given["cu_seqlens_kv"]
        lengths = first.diff()
        return {"lengths": (lengths, lengths if is_same_view(first, second) else second.diff())}
    if "padding" not in kind and kind != "arbitrary":
        return {}
    mask = given["attention_mask"]
    if isinstance(mask, Tensor):
        return {"mask": ~mask}
    return {"mask": ~mask[1], "mask_mod": lambda b, h, i, j: ~mask[0][b, 0, 0, i]}
