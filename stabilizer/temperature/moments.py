"""A guess at the temperature from the moments of the scores, as a start for the search."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.session import intercept
from ..records import AttentionCall
from ..stats.logits import tile_logits
from ..stats.masks import Tile, real_queries, source_of, visible
from .trials import Run, calling, collect, trial

_ROWS = 128


def moment_estimate(
    model: nn.Module, batches: Iterable[Any], *, reference: Iterable[Any], run: Run | None = None
) -> float:
    """V/D on ``batches`` over V/D on ``reference``, data on which temperature 1 is right.

    V is the variance of a query's scores over the other keys, and D its score on its own key less their
    mean; both are averaged over all queries and heads of self-attention. In in-context linear regression
    V/D follows the optimal temperature. On real models it is only a value for ``search(start=...)``.
    """
    run = calling(model, run)
    batches, reference = collect(batches), collect(reference, "reference")
    return _ratio(model, batches, run, "batches") / _ratio(model, reference, run, "reference")


def _ratio(model: nn.Module, batches: list[Any], run: Run, argument: str) -> float:
    sums, misses = [torch.zeros(2, dtype=torch.float64)], []
    with (
        trial(model),
        intercept(
            model,
            observe=lambda _, call: sums.append(_sums(call).cpu().double()),
            miss=lambda layer, reason: misses.append(f"The scores of {layer!r} cannot be read: {reason}."),
        ),
    ):
        for batch in batches:
            run(batch)
    if misses:
        raise ValueError(misses[0])
    variance, lead = torch.stack(sums).sum(0).tolist()
    if not (0 < variance < math.inf and 0 < lead < math.inf):
        raise ValueError(
            f"There is no moment estimate on {argument}: it needs self-attention whose queries score their "
            "own key above the others on average. Search from the default start instead."
        )
    return variance / lead


def _sums(call: AttentionCall) -> Tensor:
    """V and D, summed over the real queries that see their own key and at least two others."""
    _, _, queries, keys = call.shape
    device = source_of(call).device
    total = torch.zeros(2, device=device)
    if queries != keys:
        return total
    real = real_queries(call)
    for top in range(0, queries, _ROWS):
        rows = range(top, min(top + _ROWS, queries))
        tile = Tile.whole(call)._replace(rows=rows)
        with torch.autocast(device.type, enabled=False):
            scores = tile_logits(call, tile)
        own = torch.arange(keys, device=device) == torch.tensor(rows, device=device)[:, None]
        seen = visible(call, tile)
        seen = torch.ones_like(own) if seen is None else seen
        others = seen & ~own
        count = others.sum(-1)
        mean = scores.where(others, 0.0).sum(-1) / count
        variance = (scores - mean[..., None]).where(others, 0.0).square().sum(-1) / count
        counted = (count > 1) & (seen & own).any(-1)
        if real is not None:
            counted = counted & tile.queries(real)
        lead = scores.diagonal(top, -2, -1) - mean
        total += torch.stack([variance, lead]).where(counted, 0.0).flatten(1).sum(1)
    return total
