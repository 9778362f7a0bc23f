"""The Triton kernel that computes a call's totals. triton_launch.py gives it its arguments.

Each head of each sequence has a few programs. The last finds q-similarity. The others choose their queries,
as ``totals.choose_queries`` does, and go along the keys like flash attention: beside each row's running
maximum m they keep, with x = logit - m, the sums Σ exp(x) and Σ x·exp(x) in fp32. No logit leaves the
registers, and a tile of queries meets only the keys that its window and its sequence's length leave it.
"""

import torch
import triton
import triton.language as tl

from ..records import HIDDEN

_HIDDEN = tl.constexpr(HIDDEN)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# Or batches of varying shape would compile the kernel again and again.
_VARYING = ["heads", "group", "programs", "queries", "keys", "before", "after"]
_VARYING += ["stride", "least", "most", "phase", "halvings"]


@triton.jit(do_not_specialize=_VARYING)
def kernel(
    query: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
    real: tl.tensor,  # which queries count, where there is a mask
    ranks: tl.tensor,  # [sequences, queries]: how many, up to each, count in any head
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,  # [sequences, programs, 6, heads]: each program's totals
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    mask_strides: tl.tuple,
    real_strides: tl.tuple,
    rank_strides: tl.tuple,
    slope_strides: tl.tuple,
    heads: int,
    group: int,  # of heads that share their keys
    programs: int,
    queries: int,
    keys: int,
    before: int,
    after: int,
    stride: int,  # One query in so many is measured, but at least `least` and at most `most`.
    least: int,
    most: int,
    phase: int,
    halvings: int,  # that a binary search among the queries takes
    cap: float,
    scale: float,
    FROM_END: tl.constexpr,
    ADDITIVE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write one program's totals. Offsets are 64-bit, since a mask can pass 2**31 entries."""
    pair, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    sequence, head = pair // heads, pair % heads
    query += sequence * query_strides[0] + head * query_strides[1]
    key += sequence * key_strides[0] + head // group * key_strides[1]
    if query_starts is not None:
        query_start, key_start = tl.load(query_starts + sequence), tl.load(key_starts + sequence)
        query += query_start.to(tl.int64) * query_strides[2]
        key += key_start.to(tl.int64) * key_strides[2]
        queries, keys = queries - query_start.to(tl.int32), keys - key_start.to(tl.int32)
    if query_lengths is not None:
        queries = tl.minimum(queries, tl.load(query_lengths + sequence).to(tl.int32))
        keys = tl.minimum(keys, tl.load(key_lengths + sequence).to(tl.int32))
    shift = keys - queries if FROM_END else 0  # from a query to its own key

    # By position alone, the queries from `first` to `end` see a key.
    first, end = queries * 0, tl.where(keys > 0, queries, 0)
    if after is not None:
        first = tl.maximum(first, -after - shift)
    if before is not None:
        end = tl.minimum(end, keys + before - shift)
    length = tl.maximum(end - first, 0)
    if mask is not None:
        mask += sequence * mask_strides[0] + head * mask_strides[1]
        real += sequence * real_strides[0] + head * real_strides[1]
        ranks += sequence * rank_strides[0]
        length = tl.load(ranks + tl.maximum(queries - 1, 0)).to(tl.int32)

    d = tl.arange(0, PADDED).to(tl.int64)
    entropy, log_keys = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    counted, nans = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    highest = tl.full([TILE], -float("inf"), tl.float32)
    similarity, has_pairs = tl.sum(entropy), tl.sum(entropy)
    if program == programs - 1:
        similarity, has_pairs = _similarity(
            query, real, query_strides, real_strides, first, end, d, SIZE, PADDED, TILE
        )
    else:
        count = tl.minimum(tl.minimum(tl.maximum(length // stride, least), most), length)
        for top in range(program * TILE, count, (programs - 1) * TILE):
            i, weights = _choose(top + tl.arange(0, TILE), count, length, phase)
            if mask is None:
                i += first
            else:
                i = _search(ranks, i, queries, halvings)
                weights = tl.where(tl.load(real + i * real_strides[2]) != 0, weights, 0.0)
            live, own = weights > 0, i.to(tl.int32) + shift
            q = tl.load(
                query + i[:, None] * query_strides[2] + d[None, :] * query_strides[3],
                mask=live[:, None] & (d[None, :] < SIZE),
                other=0.0,
            )
            # Where each row's keys begin and end, before any mask.
            begins, ends = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32) + keys
            if before is not None:
                begins = tl.maximum(begins, own - before)
            if after is not None:
                ends = tl.minimum(ends, own + after + 1)
            common_begin, common_end = tl.max(tl.where(live, begins, 0)), tl.min(tl.where(live, ends, keys))

            peak = tl.full([TILE], _LOWEST, tl.float32)
            total, moment = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
            visible = ends - begins if mask is None else tl.zeros([TILE], tl.int32)
            if sinks is not None:
                sink = tl.load(sinks + head).to(tl.float32)
                peak = tl.maximum(peak, sink, propagate_nan=tl.PropagateNan.ALL)
                total += 1.0
                visible += 1
            lowest_key = tl.min(tl.where(live, begins, keys)) // TILE * TILE
            for start in range(lowest_key, tl.max(tl.where(live, ends, 0)), TILE):
                j = start + tl.arange(0, TILE)[None, :]
                k = tl.load(
                    key + j.to(tl.int64) * key_strides[2] + d[:, None] * key_strides[3],
                    mask=(j < keys) & (d[:, None] < SIZE),
                    other=0.0,
                )
                logits = tl.dot(q, k, input_precision="ieee") * scale
                if cap is not None:  # Triton's own language has no tanh.
                    logits = cap * (1 - 2 / (tl.exp(logits * (2 / cap)) + 1))
                if slopes is not None:
                    slope = tl.load(slopes + sequence * slope_strides[0] + head * slope_strides[1])
                    logits -= slope.to(tl.float32) * tl.abs(own[:, None] - j).to(tl.float32)
                if mask is not None:
                    seen = (j >= begins[:, None]) & (j < ends[:, None])
                    places = i[:, None] * mask_strides[2] + j.to(tl.int64) * mask_strides[3]
                    entries = tl.load(mask + places, mask=seen, other=0)
                    if ADDITIVE:
                        bias = entries.to(tl.float32)
                        logits += bias
                        seen &= ~(bias <= _HIDDEN)  # NaN stays visible, so that it is reported
                    else:
                        seen &= entries != 0
                    logits = tl.where(seen, logits, -float("inf"))
                    visible += tl.sum(seen.to(tl.int32), 1)
                elif (start < common_begin) | (start + TILE > common_end):  # most lie clear of both edges
                    logits = tl.where((j >= begins[:, None]) & (j < ends[:, None]), logits, -float("inf"))
                peak, total, moment = _add_logits(logits, peak, total, moment)

            row_entropy, peak = _entropy_and_peak(peak, total, moment)
            entropy += tl.where(live, weights * row_entropy, 0.0)
            log_keys += tl.where(live, weights * tl.log(tl.maximum(visible, 1).to(tl.float32)), 0.0)
            counted += weights
            nans += (live & (peak != peak)).to(tl.int32)
            highest = tl.where(live & (peak > highest), peak, highest)

    out += (sequence * programs + program) * 6 * heads + head
    tl.store(out, tl.sum(entropy))
    tl.store(out + heads, tl.sum(log_keys))
    tl.store(out + 2 * heads, tl.sum(counted))
    tl.store(out + 3 * heads, similarity)
    tl.store(out + 4 * heads, has_pairs)
    tl.store(out + 5 * heads, tl.where(tl.sum(nans) > 0, float("nan"), tl.max(highest)))


@triton.jit
def _choose(runs: tl.tensor, count: int, length: int, phase: int) -> tuple[tl.tensor, tl.tensor]:
    """Cut ``length`` queries into ``count`` runs. Return a place in each of these runs, and their sizes."""
    runs = runs.to(tl.int64)
    starts, ends = tl.minimum(runs, count) * length // count, tl.minimum(runs + 1, count) * length // count
    scatter = runs % 251
    offsets = (scatter * scatter * scatter % 251 + phase) % tl.maximum(ends - starts, 1)
    return starts + offsets, (ends - starts).to(tl.float32)


@triton.jit
def _search(ranks: tl.tensor, places: tl.tensor, queries: int, halvings: int) -> tl.tensor:
    """Return the queries that have these places among the real ones, or else the last query."""
    low, high = places * 0, places * 0 + queries - 1
    for _ in range(halvings):
        middle = (low + high) // 2
        is_later = tl.load(ranks + middle) <= places
        low, high = tl.where(is_later, tl.minimum(middle + 1, high), low), tl.where(is_later, high, middle)
    return low


@triton.jit
def _add_logits(
    logits: tl.tensor, peak: tl.tensor, total: tl.tensor, moment: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the rows' running maximum and sums after a tile of logits."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    # The floor keeps -inf out of the products.
    gap = tl.maximum(peak - higher, -60.0, propagate_nan=tl.PropagateNan.ALL)
    x = tl.maximum(logits - higher[:, None], -60.0, propagate_nan=tl.PropagateNan.ALL)
    weights, decay = tl.exp(x), tl.exp(gap)
    return higher, decay * total + tl.sum(weights, 1), decay * (moment + gap * total) + tl.sum(weights * x, 1)


@triton.jit
def _entropy_and_peak(peak: tl.tensor, total: tl.tensor, moment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # A row with a finite maximum holds a weight of 1. Without one, its visible logits were all -inf.
    entropy = tl.where(total < 0.5, float("nan"), tl.log(total) - moment / total)
    peak = tl.where(total < 0.5, -float("inf"), peak)
    return entropy, tl.where((total != total) & (peak != float("inf")), float("nan"), peak)  # max drops NaN


@triton.jit
def _similarity(
    query: tl.tensor,
    real: tl.tensor,
    query_strides: tl.tuple,
    real_strides: tl.tuple,
    first: int,
    end: int,
    d: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the mean cosine over the pairs of real queries and 1, or two zeros if there is no pair."""
    units = tl.zeros([TILE, PADDED], tl.float32)
    self_products, counts = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for top in range(first, end, TILE):
        i = (top + tl.arange(0, TILE)).to(tl.int64)
        used = i < end
        if real is not None:
            used &= tl.load(real + i * real_strides[2], mask=used, other=0) != 0
        places = i[:, None] * query_strides[2] + d[None, :] * query_strides[3]
        q = tl.load(query + places, mask=used[:, None] & (d[None, :] < SIZE), other=0.0).to(tl.float32)
        norms = tl.sqrt(tl.sum(q * q, 1))
        inverse = 1 / tl.maximum(norms, 1e-8, propagate_nan=tl.PropagateNan.ALL)
        units += q * inverse[:, None]
        self_products += (norms * inverse) * (norms * inverse)
        counts += used.to(tl.float32)
    resultant, count = tl.sum(units, 0), tl.sum(counts)
    pairs = tl.sum(resultant * resultant) - tl.sum(self_products)
    return tl.where(count > 1, pairs / tl.maximum(count * (count - 1), 1), 0.0), (count > 1).to(tl.float32)
