"""Attention inside a kernel that PyTorch cannot see into.

A kernel that is not a torch operator never reaches the function mode, so the model hands over its q and k.
They are reported like any other call, but take no temperature: the kernel gets its own arguments.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ...records import AttentionCall, checked_mask
from ..listeners import Frame, listeners, report, thread, wants_zero_logits
from ..mode_stack import current_origins, mode_off
from .base import Backend, Invocation
from .pairing import pair_hand_over
from .temperature import refuse_temperature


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
    if torch.compiler.is_compiling() or not listeners or not thread.frames or thread.suspended:
        return
    arguments = {"query": query, "key": key, "layout": layout, "causal": causal, "scale": scale, "mask": mask}
    HandOver().run(Invocation(observe_attention, (), arguments, current_origins()), thread.frames[-1])


class HandOver(Backend):
    """Reads the arguments of `observe_attention`. It matches no call, since the model calls it."""

    def read(self, call: Invocation) -> AttentionCall:
        given = call.arguments
        query, key = given["query"], given["key"]
        if given["layout"] == "bthd":
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        square = query.shape[2] == key.shape[2]
        return AttentionCall(
            query=query,
            key=key,
            scale=1 / math.sqrt(query.shape[-1]) if given["scale"] is None else given["scale"],
            causal=given["causal"],
            from_end=True,
            mask=checked_mask(given["mask"], query, key),
            self_attention=square and call.origins.same_tokens(given["query"], given["key"]),
        )

    def count_heads(self, call: Invocation) -> int:
        return int(call.arguments["query"].shape[call.arguments["layout"].index("h")])

    def run(self, call: Invocation, frame: Frame) -> None:
        query, key = call.arguments["query"], call.arguments["key"]
        if wants_zero_logits(frame):
            # The kernel gets these very tensors. Its keys may also be its values, so they have to stay.
            query.data.zero_()
        refuse_temperature(frame, self.count_heads(call))
        if pair_hand_over(frame, query, key):
            with mode_off():
                report(frame, partial(self.read, call))
