"""Which keys each query sees, and which queries are real.

A call may hide keys by a causal flag, a window, its sequences' lengths, a boolean or additive mask, a
``mask_mod``, or several at once. ``visible`` joins them into booleans, for one tile at a time, since the
whole would be as large as the attention matrix. A query is real if it sees a key and, in self-attention, some
query sees its own: that is how padding is told without being given the padding.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..records import HIDDEN, AttentionCall

Rows = range | Tensor
"""Query positions: the same range in every sequence, or integers [b or 1, t]."""

# Mask entries that are examined at once.
_CPU_MASK_ENTRIES = 2**23
_GPU_MASK_ENTRIES = 2**26  # more, for fewer launches
_MIN_MOD_PLANES = 4  # as which a mask_mod counts, since it computes with integers of eight bytes
_MINUS_INFINITY = -(2**23)  # the bits of that float32


class Tile(NamedTuple):
    """A [b, h, t, s] part of a call's logits."""

    batch: range
    heads: range  # all, or one
    rows: Rows
    keys: range

    @staticmethod
    def whole(call: AttentionCall) -> "Tile":
        """Return the tile that covers all of a call's logits."""
        if call.packing is not None:
            raise ValueError("packed sequences must be taken apart first")
        return Tile(*map(range, call.shape))

    def queries(self, tensor: Tensor) -> Tensor:
        """Return this tile's part of a broadcastable [B, H, T, ...]."""
        batch, heads, rows, _ = self
        if tensor.shape[0] > 1:
            tensor = tensor[batch.start : batch.stop]
        if tensor.shape[1] > len(heads):
            tensor = tensor[:, heads.start : heads.stop]
        if tensor.shape[2] == 1:
            return tensor
        if isinstance(rows, range):
            return tensor[:, :, rows.start : rows.stop : rows.step]
        if len(rows) == 1:
            return tensor.index_select(2, rows[0])
        sequences = torch.arange(len(tensor), device=rows.device).unsqueeze(1)
        return tensor.transpose(1, 2)[sequences, rows].transpose(1, 2)

    def entries(self, tensor: Tensor) -> Tensor:
        """Return this tile's part of a broadcastable [B, H, T, S]."""
        return self.queries(tensor[..., self.keys.start : self.keys.stop] if tensor.shape[3] > 1 else tensor)

    def indices(self, device: torch.device) -> list[Tensor]:
        """Return the sequence, head, query and key numbers, each along its own one of four axes."""
        return [_index_along(span, axis, device) for axis, span in enumerate(self)]


def _index_along(span: Rows, axis: int, device: torch.device) -> Tensor:
    if isinstance(span, Tensor):
        return span[:, None, :, None]
    shape = [-1 if other == axis else 1 for other in range(4)]
    return torch.arange(span.start, span.stop, span.step, device=device).view(shape)


def scores_or_queries(call: AttentionCall) -> Tensor:
    """Return the scores or else the queries, which have the device and dtype of the call."""
    source = call.query if call.scores is None else call.scores
    assert source is not None
    return source


def _is_masked(call: AttentionCall) -> bool:
    """Return whether keys are hidden in a way that only a look at every entry reveals."""
    return call.mask is not None or call.mask_mod is not None


def key_window(call: AttentionCall) -> tuple[int | None, int | None]:
    """Return how many keys a query sees before and after its own. None is all."""
    before, after = call.window
    return before, 0 if call.causal else after


def _diagonal_offset(call: AttentionCall) -> int | None:
    """Return n such that query i's own key is i + n, or None if that differs between sequences."""
    if not call.from_end:
        return 0
    if call.lengths is None:
        return call.shape[3] - call.shape[2]
    return 0 if call.lengths[0] is call.lengths[1] else None


def diagonal_keys(call: AttentionCall, tile: Tile) -> Tensor:
    """Return the key that each query lines up with: [b or 1, 1, t, 1]."""
    rows, shift = _index_along(tile.rows, 2, scores_or_queries(call).device), _diagonal_offset(call)
    if shift is None:
        return rows + (_lengths(call, tile, 1) - _lengths(call, tile, 0))
    return rows + shift if shift else rows


def _lengths(call: AttentionCall, tile: Tile, side: int) -> Tensor:
    """Return the sequences' lengths [b, 1, 1, 1] among the queries (side 0) or the keys (side 1)."""
    assert call.lengths is not None
    return call.lengths[side][tile.batch.start : tile.batch.stop, None, None, None]


def _reaches_padding(call: AttentionCall) -> bool:
    """Return whether ``lengths`` hides keys that a real query would otherwise see."""
    if call.lengths is None:
        return False
    return not (call.causal and (call.from_end or call.lengths[0] is call.lengths[1]))


def visible(call: AttentionCall, tile: Tile) -> Tensor | None:
    """Return which keys each query sees, [b or 1, h or 1, t or 1, s], or None if all see all.

    They are meaningless for a query that lies beyond its sequence's length.
    """
    device, (before, after), padded = scores_or_queries(call).device, key_window(call), _reaches_padding(call)
    parts = []
    if call.mask is not None:
        entries = tile.entries(call.mask)
        # NaN stays visible, so that it is reported.
        parts.append(entries if entries.dtype == torch.bool else ~(entries <= HIDDEN))
    if before is not None or after is not None or padded:
        keys, own = _index_along(tile.keys, 3, device), diagonal_keys(call, tile)
        if before is not None:
            parts.append(keys >= own - before)
        if after is not None:
            parts.append(keys <= (own + after if after else own))
        if padded:
            parts.append(keys < _lengths(call, tile, 1))
    if call.mask_mod is not None:
        parts.append(call.mask_mod(*tile.indices(device)))
    if not parts:
        return None
    seen = reduce(operator.and_, parts)
    seen = seen[(None,) * (4 - seen.ndim)]
    return seen.expand(*seen.shape[:3], len(tile.keys))


def key_tiles(
    call: AttentionCall, tile: Tile, width: int
) -> Iterator[tuple[Tile, Tensor | None, Tensor | int]]:
    """Cut ``tile`` into parts of at most ``width`` keys, without keys that none of its queries may see.

    With each come booleans for its last few keys, unless all queries see those, and how many each query sees.
    """
    (before, after), shift = key_window(call), _diagonal_offset(call)
    # By position alone, no query sees a key outside `begin` to `end`, and all see those before `common`.
    begin, common, end = 0, call.shape[3], call.shape[3]
    if (before, after) != (None, None) and shift is not None:
        lowest, highest = (row + shift for row in _row_bounds(tile.rows, call.shape[2]))
        if before is not None:
            begin = max(0, lowest - before)
        if after is not None:
            common, end = lowest + after + 1, min(end, highest + after + 1)
    masked = _is_masked(call) or _reaches_padding(call) or before is not None or shift is None
    for start in range(begin, end, width):
        keys = range(start, min(start + width, end))
        part = tile._replace(keys=keys)
        clear = 0 if masked else len(keys[: max(0, common - start)])
        seen = visible(call, tile._replace(keys=keys[clear:])) if clear < len(keys) else None
        if seen is None:
            yield part, None, len(keys)
            continue
        count = seen.sum(-1, dtype=torch.int32)
        if clear:
            count += clear
        if not (masked and seen.is_cpu):  # off the CPU, a look at the mask would wait for the device
            yield part, seen, count
            continue
        first, mixed, stop = _visible_extent(seen)
        if first < stop:
            yield tile._replace(keys=keys[first:stop]), seen[..., mixed:stop] if mixed < stop else None, count


def _row_bounds(rows: Rows, queries: int) -> tuple[int, int]:
    """Return positions that no row lies outside of, as tight as can be had without waiting for a device."""
    if isinstance(rows, range):
        return rows[0], rows[-1]
    return (int(rows.min()), int(rows.max())) if rows.is_cpu else (0, queries - 1)


def _visible_extent(seen: Tensor) -> tuple[int, int, int]:
    """Return the first key that any query sees, the next that some do not, and the end of those seen."""
    marks = seen.view(torch.uint8)
    some, every = (bytes(found.tolist()) for found in (marks.amax((0, 1, 2)), marks.amin((0, 1, 2))))
    first = len(some) - len(some.lstrip(b"\0"))
    return first, len(every) - len(every[first:].lstrip(b"\1")), len(some.rstrip(b"\0"))


def hide_(logits: Tensor, seen: Tensor) -> None:
    """Set what is not seen to -inf. Adding -inf would let a hidden NaN through."""
    if logits.is_cpu and logits.dtype == torch.float32 and seen.numel() < logits.numel():
        # A CPU's `where` takes one number at a time. Bit operations are vectorised.
        keep = seen.to(torch.int32).neg_()
        logits.view(torch.int32).bitwise_and_(keep).bitwise_or_(~keep & _MINUS_INFINITY)
    else:
        torch.where(seen, logits, logits.new_full((), -math.inf), out=logits)


def real_queries(call: AttentionCall) -> Tensor | None:
    """Mark the queries that see a key and are not padding, in [B, H, T]. Return None if all are real."""
    placed = _real_by_position(call)
    if not _is_masked(call):
        return placed
    sequences, heads, queries, _ = call.shape
    whole, step, sees, uses = Tile.whole(call), _rows_at_once(call), [], []
    for rows in (range(queries)[start : start + step] for start in range(0, queries, step)):
        seen = visible(call, whole._replace(rows=rows))
        assert seen is not None
        seen = seen.view(torch.uint8)  # on a CPU, amax of bytes is ten times as fast as any
        sees.append(seen.amax(3).expand(-1, -1, len(rows)))
        uses.append(seen.amax((1, 2)))
    real = (sees[0] if len(sees) == 1 else torch.cat(sees, 2)).view(torch.bool)
    if call.self_attention is not False:
        used = reduce(torch.maximum, uses).view(torch.bool)[:, None, :queries]
        real = real & (used if call.self_attention is True else used >= call.self_attention)
    return (real if placed is None else real & placed).expand(sequences, heads, queries)


def with_stored_mask(call: AttentionCall) -> AttentionCall:
    """Return the call with a boolean ``mask`` in place of its ``mask_mod``, unless that would be large."""
    if call.mask_mod is None or call.mask is not None or _rows_at_once(call) < call.shape[2]:
        return call
    return replace(call, mask=visible(call, Tile.whole(call)), mask_mod=None)


def _rows_at_once(call: AttentionCall) -> int:
    """Return for how many queries `visible` may be asked at once."""
    sequences, heads, queries, keys = call.shape
    most = _CPU_MASK_ENTRIES if scores_or_queries(call).is_cpu else _GPU_MASK_ENTRIES
    planes = sequences * heads
    if call.mask_mod is not None:
        if planes * queries * keys > most:  # A corner shows whether it differs between sequences and heads.
            corner = Tile.whole(call)._replace(rows=range(1), keys=range(1))
            seen = visible(call, corner)
            assert seen is not None
            planes = seen.numel()
        planes = max(planes, _MIN_MOD_PLANES)
    elif call.mask is not None and call.lengths is None:
        if call.mask.shape[2] == 1 and key_window(call) == (None, None):
            return queries
        planes = call.mask.shape[0] * call.mask.shape[1]
    return max(1, most // (planes * keys))


def _real_by_position(call: AttentionCall) -> Tensor | None:
    """Return `real_queries` as far as lengths, causality and the window decide it."""
    sequences, heads, queries, keys = call.shape
    whole, (before, after), shift = Tile.whole(call), key_window(call), _diagonal_offset(call) or 0
    first_sees = after is None or shift + after >= 0
    last_sees = before is None or queries + shift - before <= keys
    if call.lengths is None and first_sees and last_sees:
        return None
    rows, parts = _index_along(whole.rows, 2, scores_or_queries(call).device), []
    if call.lengths is not None:
        parts.append(rows < _lengths(call, whole, 0))
    if call.lengths is None or call.lengths[0] is not call.lengths[1]:  # else each sees its own key
        own = diagonal_keys(call, whole)
        first = torch.zeros_like(own) if before is None else (own - before).clamp(min=0)
        parts.append(first < (keys if call.lengths is None else _lengths(call, whole, 1)))
        if after is not None:
            parts.append(own >= -after)
    return reduce(operator.and_, parts)[..., 0].expand(sequences, heads, queries)
