"""Entropy and max logit in one pass over the keys, as a Triton kernel. ``STABILIZER_TRITON=1`` selects it.

Like flash attention, it keeps each row's running maximum m, and beside it, with x = logit - m, the sums
Σ exp(x) and Σ x·exp(x) in fp32. No logit leaves the registers. A tile of queries goes over only the keys
that its window and its sequence's length leave it.
"""

from typing import Any

import torch
from torch import Tensor

from ..records import HIDDEN, AttentionCall
from .masks import Rows, key_window

try:
    import triton
    import triton.language as tl
except ModuleNotFoundError as error:
    raise ImportError("STABILIZER_TRITON=1 needs Triton. Install triton, or unset the variable") from error

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAX_HEAD_SIZE = 256
_HIDDEN = tl.constexpr(HIDDEN)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def supports(call: AttentionCall) -> bool:
    """Return whether the kernel covers this call. It takes no ready-made scores and no flex mods."""
    if call.query is None or call.key is None or call.scores is not None:
        return False
    plain = call.score_mod is None and call.mask_mod is None and call.packing is None
    alike = call.query.dtype == call.key.dtype and call.query.dtype in _DTYPES
    return plain and alike and call.query.shape[3] <= _MAX_HEAD_SIZE


def row_statistics(call: AttentionCall, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Compute what ``rows.row_statistics`` does, for a call that the kernel supports."""
    programs, given = arguments(call, rows)
    with torch.cuda.device_of(given["query"]):
        kernel[(programs,)](**given)
    entropy, peak, keys = given["out"]
    return entropy, peak, keys


def arguments(call: AttentionCall, rows: Rows) -> tuple[int, dict[str, Any]]:
    """Return how many programs to launch, and the kernel's arguments."""
    query, key = call.query, call.key
    assert query is not None and key is not None
    sequences, heads, queries, keys = call.shape
    if not isinstance(rows, Tensor):
        rows = torch.arange(rows.start, rows.stop, rows.step, device=query.device)
    rows = rows.expand(sequences, -1)
    count, size = rows.shape[1], query.shape[3]
    mask = None if call.mask is None else call.mask.expand(call.shape)
    query_lengths, key_lengths = (
        (None, None) if call.lengths is None else map(Tensor.contiguous, call.lengths)
    )
    before, after = key_window(call)
    padded = max(16, triton.next_power_of_2(size))  # the least that tl.dot takes
    tile = 64 if padded * query.element_size() <= 256 else 32  # to fit in shared memory
    return sequences * heads * triton.cdiv(count, tile), {
        "query": query,
        "key": key,
        "mask": mask,
        "rows": rows,
        "query_lengths": query_lengths,
        "key_lengths": key_lengths,
        "slopes": None if call.slopes is None else call.slopes.expand(sequences, heads).contiguous(),
        "sinks": None if call.sinks is None else call.sinks.contiguous(),
        "out": query.new_empty(3, sequences, heads, count, dtype=torch.float32),
        "query_strides": query.stride(),
        "key_strides": key.stride(),
        "mask_strides": (0, 0, 0, 0) if mask is None else mask.stride(),
        "row_strides": rows.stride(),
        "sequences": sequences,
        "heads": heads,
        "group": heads // key.shape[1],
        "count": count,
        "queries": queries,
        "keys": keys,
        # Further than this makes no difference, and could overflow.
        "before": None if before is None else min(before, queries + keys),
        "after": None if after is None else min(after, queries + keys),
        "cap": None if call.cap is None else float(call.cap),
        "scale": float(call.scale),
        "FROM_END": call.from_end,
        "ADDITIVE": mask is not None and mask.dtype != torch.bool,
        "SIZE": size,
        "PADDED": padded,
        "TILE": tile,
    }


# Without do_not_specialize, batches of varying shape would compile it again and again.
@triton.jit(do_not_specialize=["sequences", "count", "queries", "keys"])
def kernel(
    query: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
    rows: tl.tensor,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    mask_strides: tl.tuple,
    row_strides: tl.tuple,
    sequences: int,
    heads: int,
    group: int,
    count: int,
    queries: int,
    keys: int,
    before: int,
    after: int,
    cap: float,
    scale: float,
    FROM_END: tl.constexpr,
    ADDITIVE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program takes TILE queries of one head. Offsets are 64-bit, since a mask can pass 2**31 entries."""
    tiles = tl.cdiv(count, TILE)
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    sequence, head = pair // heads, pair % heads
    slots = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    used = slots < count
    i = tl.load(rows + sequence * row_strides[0] + slots * row_strides[1], mask=used, other=0)
    d = tl.arange(0, PADDED).to(tl.int64)

    query += sequence * query_strides[0] + head * query_strides[1]
    key += sequence * key_strides[0] + head // group * key_strides[1]
    q = tl.load(
        query + i[:, None] * query_strides[2] + d[None, :] * query_strides[3],
        mask=d[None, :] < SIZE,
        other=0.0,
    )
    if query_lengths is not None:
        queries = tl.load(query_lengths + sequence).to(tl.int32)
        keys = tl.load(key_lengths + sequence).to(tl.int32)
    own = i.to(tl.int32)
    if FROM_END:
        own += keys - queries
    # Where each row's keys begin and end, before any mask.
    begins, ends = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32) + keys
    if before is not None:
        begins = tl.maximum(begins, own - before)
    if after is not None:
        ends = tl.minimum(ends, own + after + 1)
    live = used & (i < queries) & (begins < ends)
    common_begin, common_end = tl.max(tl.where(live, begins, 0)), tl.min(tl.where(live, ends, keys))

    peak = tl.full([TILE], _LOWEST, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    moment = tl.zeros([TILE], tl.float32)
    visible = tl.where(live, ends - begins, 0) if mask is None else tl.zeros([TILE], tl.int32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head).to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        total += 1.0
        visible += 1
    for start in range(
        tl.min(tl.where(live, begins, keys)) // TILE * TILE, tl.max(tl.where(live, ends, 0)), TILE
    ):
        j = start + tl.arange(0, TILE)[None, :]
        k = tl.load(
            key + j.to(tl.int64) * key_strides[2] + d[:, None] * key_strides[3],
            mask=(j < keys) & (d[:, None] < SIZE),
            other=0.0,
        )
        logits = tl.dot(q, k, input_precision="ieee") * scale
        if cap is not None:
            logits = cap * (1 - 2 / (tl.exp(logits * (2 / cap)) + 1))  # Triton's own language has no tanh
        if slopes is not None:
            logits -= tl.load(slopes + pair).to(tl.float32) * tl.abs(own[:, None] - j).to(tl.float32)
        if mask is not None:
            seen = (j >= begins[:, None]) & (j < ends[:, None])
            row = sequence * mask_strides[0] + head * mask_strides[1] + i[:, None] * mask_strides[2]
            entries = tl.load(mask + row + j.to(tl.int64) * mask_strides[3], mask=seen, other=0)
            if ADDITIVE:
                bias = entries.to(tl.float32)
                logits += bias
                seen &= ~(bias <= _HIDDEN)  # NaN stays visible, so that it is reported
            else:
                seen &= entries != 0
            logits = tl.where(seen, logits, -float("inf"))
            visible += tl.sum(seen.to(tl.int32), 1)
        elif (start < common_begin) | (start + TILE > common_end):  # most tiles lie clear of both edges
            logits = tl.where((j >= begins[:, None]) & (j < ends[:, None]), logits, -float("inf"))

        higher = tl.maximum(peak, tl.max(logits, 1))
        # The floor keeps -inf out of the products.
        gap = tl.maximum(peak - higher, -60.0, propagate_nan=tl.PropagateNan.ALL)
        x = tl.maximum(logits - higher[:, None], -60.0, propagate_nan=tl.PropagateNan.ALL)
        weights, decay = tl.exp(x), tl.exp(gap)
        moment = decay * (moment + gap * total) + tl.sum(weights * x, 1)
        total = decay * total + tl.sum(weights, 1)
        peak = higher

    # A row with a finite maximum holds a weight of 1. Without one, its visible logits were all -inf.
    entropy = tl.where(total < 0.5, float("nan"), tl.log(total) - moment / total)
    peak = tl.where(total < 0.5, -float("inf"), peak)
    peak = tl.where((total != total) & (peak != float("inf")), float("nan"), peak)  # tl.max drops NaN
    target, plane = out + pair * count + slots, sequences * heads * count
    tl.store(target, entropy, mask=used)
    tl.store(target + plane, peak, mask=used)
    tl.store(target + plane + plane, visible.to(tl.float32), mask=used)
