"""Attention inside a kernel that PyTorch cannot see into.

A kernel that is not a torch operator never reaches the function mode, so the model hands over its q and k.
They are reported like any other call, but cannot be tempered: the kernel gets its own arguments.

A model may also hand over the q and k of a kernel that is seen. The two are then one layer, so each module
call pairs its handovers with its kernels, and only the first of a pair that can be read is reported.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..records import AttentionCall, checked_mask
from .fused import Unmeasurable
from .listeners import Frame, aside, explain, factors, is_blanked, listeners, report, thread

_HIDES_MORE = (
    "its kernel has a soft cap or sinks, which observe_attention cannot express. Remove that call, as the "
    "kernel is measured without it"
)


@dataclass
class _Unpaired:
    """What one module call has run that still lacks its other half."""

    # The sizes of each one's q and k, and the layer that it was reported as.
    handovers: list[tuple[tuple[int, int], Frame]] = field(default_factory=list)
    kernels: int = 0
    declined: str | None = None  # why the last kernel cannot be read; a handover may yet stand in for it


_unpaired: WeakKeyDictionary[Frame, _Unpaired] = WeakKeyDictionary()


def observe_attention(
    query: Tensor,
    key: Tensor,
    *,
    layout: str = "bthd",
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> None:
    """Hand over the q and k of an opaque kernel, from the forward that calls it.

    It does nothing unless the model is being measured. flash-attn and xFormers do not need it.

    Args:
        layout: "bthd" for [batch, tokens, heads, size], as flash-attn takes, or "bhtd".
            The keys may have fewer heads.
        causal: The last query sees all keys, and each earlier one a key fewer, as in flash-attn.
            xFormers' ``LowerTriangularMask`` counts from the first query instead: with fewer queries
            than keys, pass it as ``mask``.
        scale: Multiplies q·k; 1/√size by default.
        mask: Broadcasts to [batch, heads, queries, keys]; True where visible, or added to the logits.
    """
    if layout not in ("bthd", "bhtd") or query.ndim != 4 or key.ndim != 4:
        raise ValueError(
            f'observe_attention takes q and k with four axes and layout="bthd" or "bhtd", got shapes '
            f"{tuple(query.shape)} and {tuple(key.shape)} and layout={layout!r}."
        )
    if torch.compiler.is_compiling() or not listeners or not thread.frames or thread.hands_off:
        return
    from .session import current_mode, mode_off  # the session imports the kernels, which import this

    frame, mode = thread.frames[-1], current_mode()
    if is_blanked(frame):
        # The kernel gets these very tensors. Its keys may also be its values, so they have to stay.
        query.data.zero_()
    refuse_temperature(frame, query.shape[layout.index("h")])

    def read() -> AttentionCall:
        q, k = (query, key) if layout == "bhtd" else (query.transpose(1, 2), key.transpose(1, 2))
        square = q.shape[2] == k.shape[2]
        return AttentionCall(
            query=q,
            key=k,
            scale=1 / math.sqrt(q.shape[-1]) if scale is None else scale,
            causal=causal,
            from_end=True,
            mask=checked_mask(mask, q, k),
            self_attention=square and (mode is None or mode.origins.same_tokens(query, key)),
        )

    unpaired = _unpaired.setdefault(frame, _Unpaired())
    if unpaired.declined is not None:
        unpaired.declined = None
    elif unpaired.kernels:
        unpaired.kernels -= 1
        return
    else:
        unpaired.handovers.append(((query.numel(), key.numel()), Frame(frame.module, calls=frame.calls)))
    with mode_off():
        report(frame, read)


def refuse_temperature(frame: Frame, heads: int) -> None:
    """A kernel runs inside an autograd Function, whose backward would not know of a change to q or scale."""
    if factors(frame, heads) is not None:
        raise ValueError(
            f"No temperature can be set on {type(frame.module).__name__}, whose kernel is opaque. "
            "Divide the kernel's softmax scale by the temperature instead, or run the model with "
            "PyTorch's own attention."
        )


def report_kernel(frame: Frame, read: Callable[[], AttentionCall]) -> None:
    """``report``, for a kernel whose q and k the model may hand over as well."""
    call, reason = None, None
    try:
        with aside():
            call = read()
    except Exception as error:
        reason = explain(error)
    if _handed_over(frame, call):
        frame.attended = True
        return
    _report_declined(frame)
    unpaired = _unpaired.setdefault(frame, _Unpaired())
    unpaired.declined = reason
    if call is not None:
        unpaired.kernels += 1
        report(frame, lambda: call)
    elif frame in thread.frames:
        frame.exits.callback(_report_declined, frame)
    else:
        _report_declined(frame)


def _handed_over(frame: Frame, call: AttentionCall | None) -> bool:
    """Take the kernel's handover, if there is one. That of a module further out must have the same sizes."""
    sizes = None if call is None else tuple(x.numel() for x in (call.query, call.key) if x is not None)
    for caller in (frame, *reversed(thread.frames)):
        waiting = _unpaired[caller].handovers if caller in _unpaired else []
        if waiting and (caller is frame or sizes in (None, waiting[0][0])):
            _, reported = waiting.pop(0)
            if call is not None and (call.cap is not None or call.sinks is not None):
                report(reported, partial(_fail, _HIDES_MORE))
            return True
    return False


def _report_declined(frame: Frame) -> None:
    unpaired = _unpaired.get(frame)
    if unpaired is None or (reason := unpaired.declined) is None:
        return
    unpaired.declined = None
    report(frame, partial(_fail, reason))


def _fail(reason: str) -> AttentionCall:
    raise Unmeasurable(reason)
