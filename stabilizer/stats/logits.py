"""An attention call as logits and weights, a tile at a time.

Capture describes attention in whichever form the model had it: ready-made scores, or queries and keys with
a scale, a soft cap, ALiBi, a bias and a ``score_mod``. ``tile_logits`` is the one function that reads these
forms, as ``masks.visible`` is for the forms of a mask. Only the Triton kernel repeats them, and
``triton_launch.supports`` must turn down any that it does not know.
"""

import torch
from torch import Tensor

from ..records import AttentionCall
from .masks import Tile, diagonal_keys, hide_, visible


def no_autocast(device: torch.device) -> torch.autocast:
    """Return a context that turns autocast off for this device."""
    return torch.autocast(
        device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False
    )


def tile_logits(
    call: AttentionCall, tile: Tile, dtype: torch.dtype = torch.float32, *, query: Tensor | None = None
) -> Tensor:
    """Compute what enters the softmax, as a new [b, h, t, s]. It is meaningless where not `visible`.

    Tiles with the same queries can share ``query``, from ``tile_queries``. Call it with autocast off.
    """
    if call.scores is not None:
        return tile.entries(call.scores).to(dtype, copy=True)
    query = tile_queries(call, tile, dtype) if query is None else query
    assert query is not None and call.key is not None
    batch, heads, _, keys = tile
    group = call.shape[1] // call.key.shape[1]
    shared = slice(heads.start // group, heads[-1] // group + 1)
    key = call.key[batch.start : batch.stop, shared, keys.start : keys.stop]
    key = key.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)  # one copy at most
    # Heads that share a key are stacked along the query axis, so the keys are never repeated.
    grouped = query.view(len(key), -1, query.shape[3])
    logits = torch.baddbmm(key.new_empty(()), grouped, key.mT, beta=0, alpha=call.scale / (call.cap or 1))
    logits = logits.view(*query.shape[:3], len(keys))
    if call.cap is not None:
        logits.tanh_().mul_(call.cap)
    if call.slopes is not None:
        distances = (
            diagonal_keys(call, tile) - torch.arange(keys.start, keys.stop, device=key.device)
        ).abs_()
        logits.addcmul_(tile.queries(call.slopes[..., None, None]).to(dtype), distances.to(dtype), value=-1)
    if call.mask is not None and call.mask.dtype != torch.bool:
        logits += tile.entries(call.mask)
    if call.score_mod is not None:
        logits = call.score_mod(logits, *tile.indices(logits.device)).to(dtype).expand_as(logits).clone()
    return logits


def tile_queries(call: AttentionCall, tile: Tile, dtype: torch.dtype) -> Tensor | None:
    """Return the tile's queries [b, h, t, D], ready to multiply, or None if the call has its scores."""
    if call.scores is not None or call.query is None:
        return None
    return tile.queries(call.query).to(dtype, memory_format=torch.contiguous_format).contiguous()


def sink_logits(call: AttentionCall, tile: Tile, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the logit on the sink as a new [b, h, t, 1], given ``shape`` (b, h, t)."""
    assert call.sinks is not None
    return tile.queries(call.sinks.view(1, -1, 1, 1)).expand(*shape, 1).to(dtype, copy=True)


def attention_map(call: AttentionCall, sequence: int, head: int | None, rows: Tensor) -> Tensor:
    """Compute the weights [len(rows), S] that these queries give to the keys, in fp32, before dropout.

    With ``head=None`` they are those of every head, [H, len(rows), S]. A sink's share is left out.
    """
    tile = Tile.whole(call)._replace(batch=range(sequence, sequence + 1), rows=rows[None])
    if head is not None:
        tile = tile._replace(heads=range(head, head + 1))
    logits = tile_logits(call, tile)
    if (seen := visible(call, tile)) is not None:
        hide_(logits, seen)
    if call.sinks is not None:
        logits = torch.cat([logits, sink_logits(call, tile, logits.shape[:3], logits.dtype)], -1)
    return (logits[0] if head is None else logits[0, 0]).softmax(-1)[..., : call.shape[3]]
