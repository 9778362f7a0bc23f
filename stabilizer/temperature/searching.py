"""Choosing a temperature by the user's own loss, and a guess at where to start.

Every trial is a pass over the batches, so the search is frugal: it steps downhill in ln τ until the best
value is bracketed, then narrows in by golden sections. The guess comes from the moments of the scores.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..capture import intercept
from ..patterns import Patterns
from ..records import AttentionCall
from ..stats.logits import tile_logits
from ..stats.masks import Tile, real_queries, scores_or_queries, visible
from ..stats.packing import one_sequence, sequence_count
from .applying import attention_temperature
from .trials import RunBatch, batch_runner, collect_batches, trial

_BRACKET_FACTOR = 1.5  # of τ in each step downhill
_RESOLUTION = 0.02  # in ln τ, so about 2%
_GOLDEN = (3 - math.sqrt(5)) / 2  # the share of the wider gap at which a golden section tries next
_QUERIES_PER_TILE = 128  # bounds the memory of the scores


@dataclass(frozen=True)
class SearchResult:
    """What `search` found. Losses are on the searched batches, so ``loss`` flatters: score on others."""

    tau: float | dict[str, float]  # for attention_temperature
    loss: float
    baseline: float  # at temperature 1
    trials: dict[float, float]  # loss by temperature, of those tried on the whole model


def search(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    loss: Callable[[Any], Tensor | float],
    per: Literal["model", "layer"] = "model",
    start: float = 1.0,
    bounds: tuple[float, float] = (0.125, 8.0),
    include: Patterns = None,
    exclude: Patterns = None,
) -> SearchResult:
    """Find the temperature with the lowest mean ``loss(batch)``, in evaluation mode without gradients.

    It walks downhill from ``start`` and narrows in to about 2%, which takes about ten passes over the
    batches. ``per="layer"`` then does the same for each layer in turn. The answer is 1 unless something
    did better. It is a mapping by layer with ``per="layer"``, ``include`` or ``exclude``.
    """
    if per not in ("model", "layer"):
        raise ValueError(f'per must be "model" or "layer", got {per!r}.')
    low, high = bounds
    if not (0 < low <= min(start, 1) and max(start, 1) <= high < math.inf and low < high):
        raise ValueError(
            f"bounds must be (low, high), positive and finite, and take in both 1 and start; got "
            f"bounds={bounds} and start={start}."
        )
    batches = collect_batches(batches)
    layers: dict[str, None] = {}

    def mean_loss(tau: float | dict[str, float]) -> float:
        with trial(model), attention_temperature(model, tau):
            mean = fmean(_as_float(loss(batch)) for batch in batches)
        return mean if math.isfinite(mean) else math.inf

    def everywhere(value: float) -> float | dict[str, float]:
        return value if include is None and exclude is None else dict.fromkeys(layers, value)

    with intercept(model, include=include, exclude=exclude, temperature=lambda n, _: layers.setdefault(n)):
        baseline = mean_loss(1.0)
    if not layers:
        raise ValueError(
            f"loss ran no attention of this {type(model).__name__}. It must call model(...), and include "
            "and exclude must leave an attention layer in."
        )
    if baseline == math.inf:
        raise ValueError("loss is not finite at temperature 1. Check that every batch has labels to score.")

    trials = {1.0: baseline}
    best = _minimise(lambda value: mean_loss(everywhere(value)), trials, start, bounds)
    if best in bounds and best != 1:
        warnings.warn(f"The loss was still falling at temperature {best:g}. Widen bounds.", stacklevel=2)
    result = SearchResult(everywhere(best), trials[best], baseline, dict(sorted(trials.items())))
    if per == "model":
        return result

    tau, lowest = dict.fromkeys(layers, best), result.loss

    def with_layer(layer: str, value: float) -> float:
        return mean_loss(tau | {layer: value})

    for layer in layers:
        known = {best: lowest}
        tau[layer] = _minimise(partial(with_layer, layer), known, best, bounds)
        lowest = known[tau[layer]]
    return replace(result, tau=tau, loss=lowest)


def _minimise(
    loss: Callable[[float], float], known: dict[float, float], start: float, bounds: tuple[float, float]
) -> float:
    """Add trials to ``known`` until the best has close neighbours on both sides. Ties go to the earliest."""
    tau = start
    while True:
        if tau not in known:
            known[tau] = loss(tau)
        best = min(known, key=known.__getitem__)
        below = max((t for t in known if t < best), default=None)
        above = min((t for t in known if t > best), default=None)
        if above is None and best < bounds[1]:
            tau = min(best * _BRACKET_FACTOR, bounds[1])
        elif below is None and best > bounds[0]:
            tau = max(best / _BRACKET_FACTOR, bounds[0])
        else:
            gap = max((math.log(t / best) for t in (below, above) if t is not None), key=abs)
            if abs(gap) <= _RESOLUTION:
                return best
            tau = best * math.exp(_GOLDEN * gap)


def _as_float(loss: Any) -> float:
    if isinstance(loss, bool) or not hasattr(loss, "__float__") or math.prod(getattr(loss, "shape", ())) != 1:
        got = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
        raise TypeError(f"loss(batch) must return one number, such as model(**batch).loss; got {got}.")
    return float(loss)


def moment_estimate(
    model: nn.Module, batches: Iterable[Any], *, reference: Iterable[Any], run: RunBatch | None = None
) -> float:
    """Estimate the temperature as V/D on ``batches`` over V/D on ``reference``, where 1 is right.

    V is the variance of a query's scores over the other keys, and D its score on its own key less their
    mean; both are averaged over all queries and heads of self-attention. In in-context linear regression
    V/D follows the optimal temperature. On real models it is only a value for ``search(start=...)``.
    """
    run = batch_runner(model, run)
    batches, reference = collect_batches(batches), collect_batches(reference, "reference")
    return _variance_over_lead(model, batches, run, "batches") / _variance_over_lead(
        model, reference, run, "reference"
    )


def _variance_over_lead(model: nn.Module, batches: list[Any], run: RunBatch, argument: str) -> float:
    sums, misses = [torch.zeros(2, dtype=torch.float64)], []
    with (
        trial(model),
        intercept(
            model,
            observe=lambda _, call: sums.append(_variance_and_lead(call).cpu().double()),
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


def _variance_and_lead(call: AttentionCall) -> Tensor:
    """Return [V, D], summed over the real queries that see their own key and at least two others."""
    _, _, queries, keys = call.shape
    device = scores_or_queries(call).device
    total = torch.zeros(2, device=device)
    if call.packing is not None or call.lengths is not None:
        return sum(
            (_variance_and_lead(one_sequence(call, number)) for number in range(sequence_count(call))), total
        )
    if queries != keys:
        return total
    real = real_queries(call)
    for top in range(0, queries, _QUERIES_PER_TILE):
        rows = range(top, min(top + _QUERIES_PER_TILE, queries))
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
