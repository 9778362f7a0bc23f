"""Attention kernels that are torch operators: flash-attn, xFormers, ``varlen_attn`` and SDPA's back ends.

A mode stays on inside an autograd Function's forward, so it meets these with all their arguments. Builds
differ in their namespace and in the order and spelling of the arguments, so an operator is known by its name
and read through its schema. An argument that is in use and not known here may change the logits, and the call
is then declined.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import OTHER_KERNELS, SDPA_FLASH, SDPA_KERNELS, operator_schema
from ..records import AttentionCall, Packing, checked_mask
from .fused import Arguments, Unmeasurable, require_dense
from .handover import refuse_temperature, report_kernel
from .listeners import Frame, tempering
from .origins import Origins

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

REMEDY = "Pass the q and k that it attends with to stabilizer.observe_attention, before the kernel"


class Offsets(NamedTuple):
    """How kernels are told of N packed sequences."""

    sums: Tensor  # [N + 1]: 0, and the running sum of their lengths
    longest: Any  # of use only as an int
    tokens: int  # on the whole axis
    starts: Tensor | None = None  # [N + 1], where there are gaps between them


def is_kernel(func: Callable[..., Any]) -> bool:
    """Whether this is one of the operators, as a packet or an overload."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name not in _NAMES and name not in _COMMON_NAMES:
        return False
    names = [name for name, _ in _parameters(func)]
    return bool(names) if name in _NAMES else names[:1] == ["q"] and "softmax_scale" in names


def attend(
    frame: Frame, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, origins: Origins
) -> Any:
    """Run the operator as it is, and report it."""
    if tempering():
        query = _bind(func, args, kwargs)[0].get("query")
        refuse_temperature(
            frame, 1 if query is None else query.shape[1 if _name(func) in SDPA_KERNELS else -2]
        )
    # transformers passes the longest length as a tensor. The operator would wait for it, and so would we.
    names = [name for name, _ in _parameters(func)]
    args = (*map(_plain, names, args), *args[len(names) :])
    kwargs = {name: _plain(name, value) for name, value in kwargs.items()}
    result = func(*args, **kwargs)
    report_kernel(frame, partial(read, func, args, kwargs, origins))
    return result


def read(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, origins: Origins | None = None
) -> AttentionCall:
    """Without ``origins``, equally many queries and keys are taken for the same tokens."""
    name, (given, unknown) = _name(func), _bind(func, args, kwargs)
    if unknown:
        raise Unmeasurable(f"its kernel is given {' and '.join(unknown)}, which is not supported. {REMEDY}")
    if not {"query", "key", "scale"} <= given.keys() or not {"causal", "custom_mask_type"} & given.keys():
        raise Unmeasurable(f"its kernel {name} does not say how it scales and masks. {REMEDY}")
    query, key, bias = given["query"], given["key"], given.get("bias")
    require_dense(query, key)
    if query.element_size() == 1:
        raise Unmeasurable(f"its kernel runs in {query.dtype}. {REMEDY}")
    packed = given.get("offsets_q") is not None
    alike = query.ndim == key.ndim and packed == (given.get("offsets_k") is not None)
    if packed and query.ndim == 3:
        query, key = query[None], key[None]
    if not alike or query.ndim != 4 or (packed and (len(query) > 1 or bias is not None)):
        raise Unmeasurable(f"its kernel {name} is given a layout that is not supported. {REMEDY}")
    if name not in SDPA_KERNELS:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
    same_tokens = bias is not None and query.shape[2] == key.shape[2]
    if same_tokens and origins is not None:
        same_tokens = origins.same_tokens(given["query"], given["key"])
    slopes, packing = given.get("alibi_slopes"), None
    if packed:
        packing = packings(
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


def packings(queries: Offsets, keys: Offsets) -> tuple[Packing, Packing]:
    def packing(side: Offsets) -> Packing:
        starts = side.sums if side.starts is None else side.starts
        known = isinstance(side.longest, int) and side.longest > 0
        return Packing(starts[:-1], side.sums.diff(), side.longest if known else side.tokens)

    first = packing(queries)
    same = same_view(queries.sums, keys.sums) and same_view(queries.starts, keys.starts)
    return first, first if same and queries.tokens == keys.tokens else packing(keys)


def same_view(first: Tensor | None, second: Tensor | None) -> bool:
    """Equality as far as it shows without a look at the values."""
    if first is None or second is None or first is second:
        return first is second
    return not first.is_meta and first.is_set_to(second)


def band(causal: bool, left: int | None, right: int | None) -> Arguments:
    """``causal`` and ``window``, from a window whose open sides are negative or None."""
    left, right = (None if side is None or side < 0 else side for side in (left, right))
    causal = causal or right == 0
    return {"causal": causal, "window": (left, None if causal else right)}


def in_use(value: Any) -> bool:
    """Whether an option has a value that could turn something on."""
    return isinstance(value, Tensor) or bool(value)


def _diagonal(name: str, given: Arguments) -> Arguments:
    """``causal``, ``window`` and ``from_end``."""
    if "custom_mask_type" in given:  # CUTLASS, whose window counts the query's own key
        kind, size = given["custom_mask_type"], given.get("window_size")
        if kind not in (0, 1, 2) or (size and not kind):
            raise Unmeasurable(f"its kernel has custom_mask_type={kind} and window_size={size}. {REMEDY}")
        return {"causal": kind > 0, "from_end": kind == 2, "window": (size - 1 if size else None, None)}
    sides = given.get("window_size") or (given.get("left"), given.get("right"))
    # SDPA's flash back end for GPUs is flash-attn, and counts from the end as that does.
    from_end = name not in SDPA_KERNELS or name == SDPA_FLASH
    return band(bool(given["causal"]), *sides) | {"from_end": from_end}


def _unexpanded(bias: Tensor) -> Tensor:
    """SDPA expands a mask for its back ends, and reading it would then cost as much as the logits."""
    return bias[tuple(slice(None if stride else 1) for stride in bias.stride())]


def _bind(func: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Arguments, list[str]]:
    """The known arguments by meaning, defaults included, and the names of the others that are in use."""
    parameters = _parameters(func)
    values = dict(parameters) | dict(zip((name for name, _ in parameters), args, strict=False)) | kwargs
    given, unknown = {}, []
    for name, value in values.items():
        if (meaning := _MEANINGS.get(name.rstrip("_"))) is not None:
            given[meaning] = value
        elif in_use(value) and not (name == "cp_world_size" and value == 1):
            unknown.append(name)
    if len(args) > len(parameters):  # a packet that resolved to another overload
        unknown.append("further arguments")
    return given, unknown


def _plain(name: str, value: Any) -> Any:
    return int(value) if _MEANINGS.get(name) in ("max_q", "max_k") and isinstance(value, Tensor) else value


def _name(func: Any) -> str:
    return str(func.__name__).partition(".")[0]


@lru_cache(maxsize=64)
def _parameters(func: Any) -> tuple[tuple[str, Any], ...]:
    """Each argument's name and default."""
    schema = operator_schema(func)
    return () if schema is None else tuple((a.name, a.default_value) for a in schema.arguments)
