"""Capture joined to statistics: ``measure``, and the accumulator that the monitor shares with it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from .capture import intercept
from .capture.names import HAND_OVER
from .patterns import Patterns
from .records import AttentionCall, LayerStats
from .stats.totals import QUERIES, add_totals, attention_totals, layer_stats

_NO_QUERIES = "in some head, no query saw a key. Check its mask, and that the batch is not empty"


class StatsAccumulator:
    """Totals by layer, in call order, and the reason for each layer that could not be measured."""

    def __init__(self, *, max_queries: int | None = None, phase: int = 0) -> None:
        self.totals: dict[str, Tensor | None] = {}
        self.misses: dict[str, str] = {}
        self._max_queries, self._phase = max_queries, phase

    def observe(self, layer: str, call: AttentionCall, *, layer_heads: int | None = None) -> None:
        """Measure a call. ``layer_heads`` counts the layer's heads on all ranks."""
        totals = attention_totals(
            call, max_queries=self._max_queries, phase=self._phase, layer_heads=layer_heads
        )
        self.add(layer, totals)

    def add(self, layer: str, totals: Tensor) -> None:
        """Add totals [6, heads] to a layer's, unless it has been missed."""
        if layer not in self.misses:
            earlier = self.totals.get(layer)
            self.totals[layer] = totals if earlier is None else add_totals(earlier, totals)

    def miss(self, layer: str, reason: str) -> None:
        """Note that a call of the layer could not be measured, which voids all of its calls."""
        self.totals[layer] = None  # what was measured of it so far would pass for the whole
        self.misses.setdefault(layer, reason)

    def stats(self) -> dict[str, LayerStats]:
        """Return each layer's statistics. A missed layer's are all None."""
        return {name: LayerStats() if t is None else layer_stats(t) for name, t in self.totals.items()}

    def problems(self, model: nn.Module) -> list[str]:
        """Return what the user must be told: one message for each reason."""
        if not self.totals:
            return [
                f"stabilizer found no attention in {type(model).__name__}. If every layer was skipped this "
                "time (LayerDrop), nothing is wrong. Otherwise check that the model is called as model(...) "
                "while it is watched, and that include and exclude leave its attention layers in. For a "
                f"custom kernel, {HAND_OVER}."
            ]
        by_reason: dict[str, list[str]] = {}
        idle = {
            name: _NO_QUERIES for name, t in self.totals.items() if t is not None and not t[QUERIES].all()
        }
        for layer, reason in (self.misses | idle).items():
            by_reason.setdefault(reason, []).append(layer)
        return [
            f"stabilizer cannot measure {layers[0] or type(model).__name__!r}"
            + (f" and {len(layers) - 1} more" if len(layers) > 1 else "")
            + f": {reason}. Or leave it out with exclude=."
            for reason, layers in by_reason.items()
        ]


@contextmanager
def measure(
    model: nn.Module, *, include: Patterns = None, exclude: Patterns = None
) -> Iterator[Mapping[str, LayerStats]]:
    """Measure the attention that ``model`` runs inside the block, exactly.

    Yields a mapping from module name to ``LayerStats``, in call order, which is filled when the block
    ends. Repeated calls of a module are pooled. ``include`` and ``exclude`` are globs on module names.
    """
    accumulator, layers = StatsAccumulator(), dict[str, LayerStats]()
    with intercept(
        model, include=include, exclude=exclude, observe=accumulator.observe, miss=accumulator.miss
    ):
        yield layers
    layers.update(accumulator.stats())
    for problem in accumulator.problems(model):
        warnings.warn(problem, stacklevel=3)
