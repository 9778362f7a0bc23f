"""Packed sequences as ordinary calls.

Sequences are sorted by length, and those of like length are gathered into one padded batch, so that a pack
costs about the sum of its sequences' squares. On a CPU the lengths are there to read. Elsewhere reading them
would wait for the device, so the batches are sized by what must hold: of n tokens, the r-th longest sequence
has at most n / r. The Triton kernel needs none of this: it reads each sequence where it lies.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..records import AttentionCall, Packing

# A batch takes sequences down to this share of its longest.
_CPU_SHARE = 0.75  # a CPU pays for padding
_GPU_SHARE = 0.5  # a GPU pays for launches
_SHORT_LENGTH = 32  # tokens, below which padding costs less than another batch


def sequence_count(call: AttentionCall) -> int:
    """Return the number of sequences in a call, packed or not."""
    return call.shape[0] if call.packing is None else len(call.packing[0].starts)


def one_sequence(call: AttentionCall, number: int) -> AttentionCall:
    """Take one sequence out of a call with ``packing`` or ``lengths``. This waits for the device."""
    assert call.query is not None and call.key is not None
    batch = slice(number, number + 1)
    query, key, mask = call.query, call.key, call.mask
    if call.packing is not None:
        query, key = (
            tokens.narrow(2, int(packing.starts[number]), int(packing.lengths[number]))
            for tokens, packing in zip((query, key), call.packing, strict=True)
        )
    else:
        assert call.lengths is not None
        queries, keys = (int(lengths[number]) for lengths in call.lengths)
        query, key = query[batch, :, :queries], key[batch, :, :keys]
        mask = None if mask is None else mask.expand(call.shape)[batch, :, :queries, :keys]
    return replace(
        call, query=query, key=key, mask=mask, slopes=_slopes(call, batch), lengths=None, packing=None
    )


def padded_batches(call: AttentionCall) -> Iterator[AttentionCall]:
    """Yield calls with ``lengths`` that hold each packed sequence once. Empty ones may be left out."""
    assert call.packing is not None and call.query is not None and call.key is not None
    queries, keys = call.packing
    same = queries is keys
    sizes, order = (queries.lengths if same else queries.lengths + keys.lengths).sort(descending=True)
    if sizes.is_cpu:
        bounds = sizes.tolist()
    else:
        tokens = call.shape[2] if same else call.shape[2] + call.shape[3]
        longest = queries.longest if same else queries.longest + keys.longest
        bounds = [min(longest, tokens // rank) for rank in range(1, len(sizes) + 1)]
    for ranks in _similar_lengths(bounds, _CPU_SHARE if sizes.is_cpu else _GPU_SHARE):
        chosen, bound = order[ranks], bounds[ranks.start]
        places, lengths = _token_positions(queries, chosen, bound, call.shape[2])
        key_places, key_lengths = (
            (places, lengths) if same else _token_positions(keys, chosen, bound, call.shape[3])
        )
        yield replace(
            call,
            query=call.query[0].transpose(0, 1)[places].transpose(1, 2),
            key=call.key[0].transpose(0, 1)[key_places].transpose(1, 2),
            slopes=_slopes(call, chosen),
            lengths=(lengths, key_lengths),
            packing=None,
        )


def _similar_lengths(bounds: list[int], share: float) -> Iterator[slice]:
    """Yield the runs of like size among descending ``bounds``, without the zeros."""
    first = 0
    for rank, bound in enumerate([*bounds, 0]):
        if rank > first and (not bound or max(bound, _SHORT_LENGTH) < share * bounds[first]):
            yield slice(first, rank)
            first = rank
        if not bound:
            return


def _token_positions(packing: Packing, chosen: Tensor, bound: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Return the chosen sequences' positions [n, width], padded with those that follow, and lengths [n]."""
    lengths = packing.lengths[chosen]
    width = int(lengths.max()) if lengths.is_cpu else min(bound, packing.longest, tokens)
    places = packing.starts[chosen].unsqueeze(1) + torch.arange(width, device=chosen.device)
    return places.clamp_(max=tokens - 1), lengths


def _slopes(call: AttentionCall, chosen: Tensor | slice) -> Tensor | None:
    return call.slopes if call.slopes is None or len(call.slopes) == 1 else call.slopes[chosen]
