"""Attention inside a kernel that PyTorch cannot see into.

flash-attn and xFormers never reach the function mode as attention, so the model hands over its q and k. They
are reported like any other call, but cannot be tempered: the kernel gets its own arguments.
"""

import math

import torch
from torch import Tensor

from ..records import AttentionCall, checked_mask
from .listeners import factors, listeners, report, thread
from .session import current_mode, mode_off


def observe_attention(
    query: Tensor,
    key: Tensor,
    *,
    layout: str = "bthd",
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> None:
    """Hand over the q and k of an opaque kernel (flash-attn, xFormers), from the forward that calls it.

    It does nothing unless the model is being measured.

    Args:
        layout: "bthd" for [batch, tokens, heads, size], as those kernels take, or "bhtd".
            The keys may have fewer heads.
        causal: The last query sees all keys, and each earlier one a key fewer.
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
    frame, mode = thread.frames[-1], current_mode()
    if factors(frame, query.shape[layout.index("h")]) is not None:
        raise ValueError(
            f"No temperature can be set on {type(frame.module).__name__}, whose kernel is opaque. "
            "Divide the kernel's softmax scale by the temperature instead."
        )

    def read() -> AttentionCall:
        q, k = (query, key) if layout == "bhtd" else (query.transpose(1, 2), key.transpose(1, 2))
        shift = k.shape[2] - q.shape[2]
        return AttentionCall(
            query=q,
            key=k,
            scale=1 / math.sqrt(q.shape[-1]) if scale is None else scale,
            causal=causal and not shift,
            mask=checked_mask(mask, q, k),
            mask_mod=(lambda b, h, i, j: j <= i + shift) if causal and shift else None,
            self_attention=not shift and (mode is None or mode.origins.same_tokens(query, key)),
        )

    with mode_off():
        report(frame, read)
