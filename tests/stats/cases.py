"""Calls that the tiled code and the Triton kernel must both get right: name -> (call, rows)."""

import math
from dataclasses import replace

import torch

from stabilizer.records import AttentionCall, Packing


def build(keys):
    """``keys`` should span several tiles, and end inside one."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    def call(
        heads=1, shared=None, size=16, queries=keys, sequences=1, dtype=torch.float32, gain=2, **options
    ):
        q = (gain * normal(sequences, queries, heads, size)).to(dtype).transpose(1, 2)
        k = normal(sequences, keys, shared or heads, size).to(dtype).transpose(1, 2)
        return AttentionCall(q, k, size**-0.5, **options)

    def edited(call, operand, index, value):
        getattr(call, operand)[index] = value
        return call

    position = torch.arange(keys)
    padding = torch.stack([position < keys // 3, position >= keys - 20]).view(2, 1, 1, keys)
    window = ((position[:, None] - position).abs() < 9).view(1, 1, keys, keys)
    bias = normal(1, 2, keys, keys).masked_fill(~window, -math.inf)
    lowest = torch.zeros(2, 1, 1, keys).half().masked_fill(~padding, torch.finfo(torch.half).min)
    offset = edited(edited(call(), "query", (..., 0), 200.0), "key", (..., 0), 200.0)
    lengths, fewer = torch.tensor([keys, keys // 2, 0]), torch.tensor([9, 20, 4])
    slopes = torch.tensor([[0.5, 0.01], [0.1, 0.2], [0.3, 0.0]])
    calls = {
        "plain": call(),
        "causal": call(causal=True),
        "grouped": call(heads=6, shared=2, queries=20, sequences=2),
        "one query": call(heads=2, queries=1),
        "causal with fewer queries": call(queries=70, causal=True),
        "padded on either side": call(sequences=2, mask=padding, causal=True),
        "window": call(mask=window),
        "bias by head": call(heads=2, mask=bias),
        "fp16 with its minimum as the mask": call(sequences=2, dtype=torch.half, mask=lowest),
        "causal from the end": call(queries=20, causal=True, from_end=True),
        "more queries than keys": call(queries=keys + 30, causal=True, from_end=True),
        "sliding window": call(causal=True, window=(70, None)),
        "window on both sides": call(queries=20, window=(3, 5), from_end=True),
        "window and mask": call(sequences=2, mask=padding, window=(0, 2**40)),
        "soft cap": call(gain=20, cap=5.0, causal=True),
        "sinks": call(heads=2, queries=20, sinks=torch.tensor([9.0, -1.0]), causal=True),
        "lengths": call(sequences=3, lengths=(lengths, lengths), causal=True),
        "everything": call(
            heads=2,
            shared=1,
            sequences=3,
            queries=20,
            lengths=(fewer, lengths),
            from_end=True,
            window=(30, 2),
            cap=3.0,
            slopes=slopes,
            sinks=torch.tensor([1.0, 0.0]),
        ),
        "odd head size": call(size=5),
        "large head size": call(size=160, queries=40),
        "bf16": call(dtype=torch.bfloat16, causal=True),
        "logits of 10,000": call(gain=2500, causal=True),
        "logits of 10,000 in bf16": call(gain=2500, dtype=torch.bfloat16, causal=True),
        "broad at 10,000": offset,
        "broad at -10,000": replace(offset, scale=-offset.scale),
        "NaN in a query": edited(call(), "query", (0, 0, 3), math.nan),
        "NaN in a key": edited(call(causal=True), "key", (0, 0, keys // 2), math.nan),
        "NaN in a hidden key": edited(call(sequences=2, mask=padding), "key", (0, 0, -1), math.nan),
        "infinite logits": edited(edited(call(), "key", (..., 0), 1.0), "query", (0, 0, 3, 0), math.inf),
        "all logits -inf": edited(edited(call(), "key", (..., 0), 1.0), "query", (0, 0, 3, 0), -math.inf),
    }
    chosen = torch.randint(keys, (2, 70), generator=generator).sort().values
    return {name: (call, range(call.shape[2])) for name, call in calls.items()} | {
        "every third query": (call(causal=True), range(1, keys, 3)),
        "chosen queries": (call(sequences=2, causal=True), chosen[:1]),
        "chosen by sequence": (call(heads=2, sequences=2, mask=bias, causal=True), chosen),
    }


def earlier_keys(b, h, i, j):
    return j < i - 3


def packed(lengths, key_lengths=None, device="cpu", **options):
    def side(lengths):
        sizes = torch.tensor(lengths)
        packing = Packing((sizes.cumsum(0) - sizes).to(device), sizes.to(device), max(lengths))
        return torch.randn(1, 2, sum(lengths), 8, device=device), packing

    (query, first), (key, second) = side(lengths), side(key_lengths or lengths)
    return AttentionCall(
        query, key, packing=(first, second if key_lengths else first), from_end=True, **options
    )


def to_device(device, call, rows):
    moved = {name: value.to(device) for name, value in vars(call).items() if isinstance(value, torch.Tensor)}
    if call.lengths is not None:
        moved["lengths"] = tuple(lengths.to(device) for lengths in call.lengths)
    if call.packing is not None:
        moved["packing"] = tuple(
            replace(one, starts=one.starts.to(device), lengths=one.lengths.to(device)) for one in call.packing
        )
    return replace(call, **moved), rows if isinstance(rows, range) else rows.to(device)
