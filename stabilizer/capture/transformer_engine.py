"""TransformerEngine's ``DotProductAttention``, and Megatron's subclass of it.

Its cuDNN kernels are not torch operators, so the call is read from the module's arguments and settings, by
the rules that its forward applies to them. TransformerEngine is never imported.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..records import AttentionCall, checked_mask
from .fused import Arguments, Unmeasurable, require_dense
from .kernels import REMEDY, Offsets, band, in_use, packings, same_view

_PACKED = (
    "qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q "
    "max_seqlen_kv"
)
_KNOWN = (
    f"{_PACKED} query_layer key_layer value_layer qkv_layer kv_layer qkv_interleave_dim attention_mask "
    "attn_mask_type window_size bottom_right_diagonal core_attention_bias_type core_attention_bias "
    "alibi_slopes checkpoint_core_attention fast_zero_fill pad_between_seqs fp8_output bf16_backward "
    "num_splits"
)
_TO_BHTD = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3), "thd": (0, 2, 1, 3)}


def is_attention(module: nn.Module) -> bool:
    return any(_is(cls, "transformer_engine", "DotProductAttention") for cls in type(module).__mro__)


def heads(module: Any) -> int:
    """Those on this rank."""
    return int(module.num_attention_heads // module.tp_size)


def read(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionCall:
    given = _arguments(module, args, kwargs)
    if unknown := [name for name, value in given.items() if name not in _KNOWN.split() and in_use(value)]:
        raise Unmeasurable(f"it is given {' and '.join(unknown)}, which is not supported. {REMEDY}")
    group = module.cp_group
    if group is not None and (isinstance(group, list) or group.size() > 1):
        raise Unmeasurable("context parallelism spreads its keys over ranks. Measure a run without it")
    query, key = _query_and_key(given)
    quantized = type(query).__module__.startswith("transformer_engine.")
    if quantized or (getattr(module, "fp8", False) and module.fp8_meta["recipe"].fp8_dpa):
        raise Unmeasurable(f"its kernel runs in FP8. {REMEDY}")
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
    fields = band(causal, *sides) | _bias(given, query, scale)
    hidden = _hidden(given, kind, layout, query, key)
    if "mask_mod" in hidden and (causal or sides != (-1, -1) or "slopes" in fields):
        raise Unmeasurable(
            "its padding masks leave the diagonal unclear. Pass it cu_seqlens_q and cu_seqlens_kv instead"
        )
    if "mask" in fields and "packing" in hidden:
        raise Unmeasurable(f"it adds a bias to packed sequences. {REMEDY}")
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


def _is(cls: type, package: str, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.partition(".")[0] == package


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """What reaches TransformerEngine's own forward, by name, without those that are None."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    given = dict(inspect.signature(vars(owner)["forward"]).bind(module, *args, **kwargs).arguments)
    del given[next(iter(given))]  # self
    if _is(owner, "megatron", "TEDotProductAttention"):
        packed, bias = given.pop("packed_seq_params", None), given.pop("attention_bias", None)
        given |= {f"{name}_layer": given.pop(name) for name in ("query", "key", "value")}
        given |= {name: getattr(packed, name, None) for name in (*_PACKED.split(), "cp_group")}
        given["attn_mask_type"] = given["attn_mask_type"].name
        if bias is not None:
            given |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    elif not _is(owner, "transformer_engine", "DotProductAttention"):
        raise Unmeasurable(f"{owner.__name__} has its own forward around TransformerEngine's. {REMEDY}")
    return {name: value for name, value in given.items() if value is not None}


def _query_and_key(given: Arguments) -> tuple[Tensor, Tensor]:
    axis = given.get("qkv_interleave_dim", -3)
    if "qkv_layer" in given:
        return given["qkv_layer"].select(axis, 0), given["qkv_layer"].select(axis, 1)
    key = given["kv_layer"].select(axis, 0) if "kv_layer" in given else given["key_layer"]
    return given["query_layer"], key


def _bias(given: Arguments, query: Tensor, scale: float) -> Arguments:
    """``slopes``, an additive ``mask`` or nothing."""
    kind, heads = given.get("core_attention_bias_type", "no_bias"), query.shape[1]
    if kind == "alibi":
        slopes = given["alibi_slopes"] if "alibi_slopes" in given else _usual_slopes(heads, query.device)
        return {"slopes": slopes.reshape(-1, heads)}
    if kind == "no_bias":
        return {}
    bias = given["core_attention_bias"]
    return {"mask": bias.float() * scale if kind == "pre_scale_bias" else bias}


def _usual_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series down to 2⁻⁸. Heads beyond a power of two fall between its first terms."""
    power = 2 ** (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, device=device)
    return torch.exp2(steps.where(steps <= power, steps - power - 0.5) * (-8 / power))


def _hidden(given: Arguments, kind: str, layout: str, query: Tensor, key: Tensor) -> Arguments:
    """The fields that hide padding, or an arbitrary mask. TransformerEngine's masks are True where hidden."""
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
        return {"packing": packings(queries, keys)}
    if "padding" in kind and "cu_seqlens_q" in given:
        first, second = given["cu_seqlens_q"], given["cu_seqlens_kv"]
        lengths = first.diff()
        return {"lengths": (lengths, lengths if same_view(first, second) else second.diff())}
    if "padding" not in kind and kind != "arbitrary":
        return {}
    mask = given["attention_mask"]
    if isinstance(mask, Tensor):
        return {"mask": ~mask}
    return {"mask": ~mask[1], "mask_mod": lambda b, h, i, j: ~mask[0][b, 0, 0, i]}
