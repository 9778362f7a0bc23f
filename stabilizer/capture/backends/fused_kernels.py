"""Attention kernels that are torch operators: flash-attn, xFormers, ``varlen_attn`` and SDPA's back ends.

A mode stays on inside an autograd Function's forward, so it meets these with all their arguments. Builds
differ in their namespace and in the order and spelling of the arguments, so an operator is known by its name
and read through its schema. An argument that is in use and not known here may change the logits, and the call
is then declined.
"""

import math
from typing import Any

from torch import Tensor

from ..._torch import OTHER_KERNELS, SDPA_FLASH, SDPA_KERNELS
from ...records import AttentionCall, checked_mask
from ..errors import Unmeasurable
from ..listeners import Frame
from .arguments import HAND_OVER_ADVICE, Offsets, causal_and_window, is_in_use, require_dense, to_packings
from .base import Arguments, Backend, Invocation, operator_defaults

# SDPA's take [B, H, T, D]. The others take [B, T, H, D], or [tokens, H, D] when packed.
_NAMES = {*SDPA_KERNELS, *OTHER_KERNELS, "_flash_attn_forward", "_flash_attn_varlen_forward", "flash_fwd"}
_COMMON_NAMES = {"fwd", "varlen_fwd", "fwd_kvcache"}  # attention only if they take a softmax scale

_SPELLINGS = {
    "query": "q",
    "key": "k",
    "scale": "softmax_scale",
    "causal": "is_causal",
    "left": "window_size_left window_left",
    "right": "window_size_right window_right",
    "window_size": "",
    "custom_mask_type": "",
    "softcap": "",
    "alibi_slopes": "",
    "sinks": "s_aux learnable_sink",
    "bias": "attn_bias attn_mask",
    "offsets_q": "cu_seqlens_q cu_seq_q cum_seq_q",
    "offsets_k": "cu_seqlens_k cu_seq_k cum_seq_k",
    "max_q": "max_seqlen_q",
    "max_k": "max_seqlen_k",
    # These leave the logits as they are.
    "harmless": "v value v_descale descale_v out p dropout_p p_dropout gen return_softmax "
    "return_debug_mask compute_log_sumexp unpadded_lse zero_tensors enable_gqa pack_gqa num_splits "
    "use_kvsplit sm_margin scheduler_metadata deterministic rotary_interleaved is_rotary_interleaved "
    "backend return_lse",
}
_MEANINGS = {word: name for name, words in _SPELLINGS.items() for word in (name, *words.split())}


class FusedKernels(Backend):
    """The operators of flash-attn, xFormers and PyTorch, in any of their builds."""

    def matches(self, function: Any) -> bool:
        name = _name(function)
        if name not in _NAMES and name not in _COMMON_NAMES:
            return False
        parameters = list(operator_defaults(function))
        return (
            bool(parameters) if name in _NAMES else parameters[:1] == ["q"] and "softmax_scale" in parameters
        )

    def read(self, call: Invocation) -> AttentionCall:
        name, (given, unknown) = _name(call.function), _by_meaning(call)
        if unknown:
            raise Unmeasurable(
                f"its kernel is given {' and '.join(unknown)}, which is not supported. {HAND_OVER_ADVICE}"
            )
        if not {"query", "key", "scale"} <= given.keys() or not {"causal", "custom_mask_type"} & given.keys():
            raise Unmeasurable(f"its kernel {name} does not say how it scales and masks. {HAND_OVER_ADVICE}")
        query, key, bias = given["query"], given["key"], given.get("bias")
        require_dense(query, key)
        if query.element_size() == 1:
            raise Unmeasurable(f"its kernel runs in {query.dtype}. {HAND_OVER_ADVICE}")
        packed = given.get("offsets_q") is not None
        alike = query.ndim == key.ndim and packed == (given.get("offsets_k") is not None)
        if packed and query.ndim == 3:
            query, key = query[None], key[None]
        if not alike or query.ndim != 4 or (packed and (len(query) > 1 or bias is not None)):
            raise Unmeasurable(
                f"its kernel {name} is given a layout that is not supported. {HAND_OVER_ADVICE}"
            )
        if name not in SDPA_KERNELS:
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        same_tokens: bool | Tensor = bias is not None and query.shape[2] == key.shape[2]
        if same_tokens:
            same_tokens = call.origins.same_tokens(given["query"], given["key"])
        slopes, packing = given.get("alibi_slopes"), None
        if packed:
            packing = to_packings(
                Offsets(given["offsets_q"], given.get("max_q"), query.shape[2]),
                Offsets(given["offsets_k"], given.get("max_k"), key.shape[2]),
            )
        return AttentionCall(
            query=query,
            key=key,
            scale=1 / math.sqrt(query.shape[3]) if given["scale"] is None else given["scale"],
            mask=None if bias is None else checked_mask(_unexpanded(bias), query, key),
            self_attention=same_tokens,
            cap=given["softcap"] if (given.get("softcap") or 0) > 0 else None,
            slopes=None if slopes is None else slopes.reshape(-1, query.shape[1]),
            sinks=given.get("sinks"),
            packing=packing,
            **_diagonal(name, given),
        )

    def count_heads(self, call: Invocation) -> int:
        query = _by_meaning(call)[0].get("query")
        if query is None:
            return 1
        return int(query.shape[1 if _name(call.function) in SDPA_KERNELS else -2])

    def run_and_report(self, call: Invocation, frame: Frame) -> Any:
        # transformers passes the longest length as a tensor. The operator would wait for it, and so would we.
        lengths = {
            name: int(value)
            for name, value in call.arguments.items()
            if _MEANINGS.get(name) in ("max_q", "max_k") and isinstance(value, Tensor)
        }
        return super().run_and_report(call.replacing(**lengths), frame)


def _diagonal(name: str, given: Arguments) -> Arguments:
    """Return the fields ``causal``, ``window`` and ``from_end``."""
    if "custom_mask_type" in given:  # CUTLASS, whose window counts the query's own key
        kind, size = given["custom_mask_type"], given.get("window_size")
        if kind not in (0, 1, 2) or (size and not kind):
            raise Unmeasurable(
                f"its kernel has custom_mask_type={kind} and window_size={size}. {HAND_OVER_ADVICE}"
            )
        return {"causal": kind > 0, "from_end": kind == 2, "window": (size - 1 if size else None, None)}
    sides = given.get("window_size") or (given.get("left"), given.get("right"))
    # SDPA's flash back end for GPUs is flash-attn, and counts from the end as that does.
    from_end = name not in SDPA_KERNELS or name == SDPA_FLASH
    return causal_and_window(bool(given["causal"]), *sides) | {"from_end": from_end}


def _unexpanded(bias: Tensor) -> Tensor:
    """Undo SDPA's expansion of a mask, which would cost as much to read as the logits."""
    return bias[tuple(slice(None if stride else 1) for stride in bias.stride())]


def _by_meaning(call: Invocation) -> tuple[Arguments, list[str]]:
    """Return the known arguments by meaning, defaults included, and the names of the others in use."""
    given, unknown = {}, []
    for name, value in call.arguments.items():
        if (meaning := _MEANINGS.get(name.rstrip("_"))) is not None:
            given[meaning] = value
        elif is_in_use(value) and not (name == "cp_world_size" and value == 1):
            unknown.append(name)
    if len(call.args) > len(call.parameters):  # a packet that resolved to another overload
        unknown.append("further arguments")
    return given, unknown


def _name(function: Any) -> str:
    """Return an operator's name without its namespace and overload."""
    return str(getattr(function, "__name__", "")).partition(".")[0]
