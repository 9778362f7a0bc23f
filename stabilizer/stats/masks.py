"""Which keys each query sees, and which queries are real."""

import torch
from torch import Tensor

from ..records import HIDDEN, AttentionCall

_BLOCK = 2**24  # mask entries examined at once


def block(tensor: Tensor, batch: range, rows: range) -> Tensor:
    """The part of a broadcastable [B, H, T, ...] tensor that belongs to these sequences and queries."""
    if tensor.shape[0] > 1:
        tensor = tensor[batch.start : batch.stop]
    return tensor[:, :, rows.start : rows.stop : rows.step] if tensor.shape[2] > 1 else tensor


def indices(batch: range, heads: int, rows: range, keys: int, device: torch.device) -> list[Tensor]:
    """Sequence, head, query and key numbers, each along its own axis of a [b, H, t, S] block."""
    spans = (batch, range(heads), rows, range(keys))
    return [
        torch.arange(span.start, span.stop, span.step, device=device).view([-1] + [1] * (3 - axis))
        for axis, span in enumerate(spans)
    ]


def visible(call: AttentionCall, batch: range, rows: range, device: torch.device) -> Tensor | None:
    """Booleans [b or 1, H or 1, t or 1, S] for a block of queries, or None if they see every key."""
    _, heads, _, keys = call.shape
    seen = None
    if call.mask is not None:
        seen = block(call.mask, batch, rows)
        if seen.dtype != torch.bool:
            seen = ~(seen <= HIDDEN)  # NaN stays visible, so that it is reported
    if call.causal or call.mask_mod is not None:
        b, h, i, j = indices(batch, heads, rows, keys, device)
        if call.causal:
            seen = j <= i if seen is None else seen & (j <= i)
        if call.mask_mod is not None:
            allowed = call.mask_mod(b, h, i, j)
            seen = allowed if seen is None else seen & allowed
    if seen is None:
        return None
    seen = seen[(None,) * (4 - seen.ndim)]
    return seen.expand(*seen.shape[:3], keys)


def real_queries(call: AttentionCall, device: torch.device) -> Tensor | None:
    """Booleans [B, H, T] for the queries that see a key and are not padding, or None if all are real."""
    if call.mask is None and call.mask_mod is None:
        return None
    sequences, heads, queries, keys = call.shape
    if call.mask is not None and call.mask_mod is None:
        width = call.mask.shape[0] * call.mask.shape[1] * keys
    else:
        width = sequences * heads * keys
    real = torch.empty(sequences, heads, queries, dtype=torch.bool, device=device)
    used = torch.zeros(sequences, keys, dtype=torch.bool, device=device)
    step = max(1, _BLOCK // width)
    for start in range(0, queries, step):
        seen = visible(call, range(sequences), range(start, min(start + step, queries)), device)
        assert seen is not None
        real[:, :, start : start + step] = seen.any(-1)
        used |= seen.any(2).any(1)
    if call.self_attention is not False:
        real &= used[:, None, :queries] | ~torch.as_tensor(call.self_attention)
    return real
