"""Choosing temperatures that give a wanted entropy, also on sequences longer than those in training.

Entropy rises with temperature, so this is root finding. Each pass over the batches measures every layer and
moves all the temperatures at once, so the cost does not grow with their number.
"""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..capture import intercept
from ..measuring import StatsAccumulator
from ..patterns import Patterns
from .applying import attention_temperature
from .trials import RunBatch, batch_runner, collect_batches, trial

_TOLERANCE = 0.002  # in the target's unit
_COARSE_TOLERANCE = 0.01  # accepted in the end, as half precision can do no better
_MAX_PASSES = 40  # over the batches, so that a target out of reach ends in an error
_MAX_LOG_TAU = math.log(1e6)  # beyond it, attention is uniform or one-hot already

ByLayer = dict[str, float | list[float]]


def for_entropy(
    model: nn.Module,
    batches: Iterable[Any],
    target: float,
    *,
    per: Literal["layer", "head"] = "layer",
    run: RunBatch | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> ByLayer:
    """Find temperatures by layer at which normalised entropy on these batches is ``target``, in (0, 1).

    ``per="layer"`` sets the mean of each layer's heads, and ``per="head"`` every head. ``run(batch)`` calls
    the model; by default as ``model(**batch)`` for a mapping, else ``model(batch)``.
    """
    if not isinstance(target, Real) or not 0 < target < 1:
        raise ValueError(f"target is a normalised entropy, above 0 and below 1 (uniform); got {target!r}.")
    meter = _EntropyMeter(model, batch_runner(model, run), "normalized_entropy", per, include, exclude)
    batches = collect_batches(batches)
    found = meter.read(batches, 1.0)
    return _solve(meter, batches, found, {name: torch.full_like(x, target) for name, x in found.items()})


def for_length(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    reference: Iterable[Any],
    per: Literal["layer", "head"] = "layer",
    run: RunBatch | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> ByLayer:
    """Find temperatures by layer that give long ``batches`` the entropy, in nats, of ``reference`` at 1.

    ``reference`` holds batches of the training length. The options are those of ``for_entropy``.
    """
    meter = _EntropyMeter(model, batch_runner(model, run), "entropy", per, include, exclude)
    batches, reference = collect_batches(batches), collect_batches(reference, "reference")
    wanted, found = meter.read(reference, 1.0), meter.read(batches, 1.0)
    if different := sorted(wanted.keys() ^ found.keys()):
        raise ValueError(f"{different[0]!r} runs on only one of batches and reference. Add it to exclude=.")
    return _solve(meter, batches, found, wanted)


def yarn(ratio: float) -> float:
    """Return YaRN's temperature at ``ratio`` times the training length: 1 / (0.1 ln ratio + 1)².

    >>> round(yarn(8), 4), yarn(0.5)
    (0.6853, 1.0)
    """
    if not 0 < ratio < math.inf:
        raise ValueError(f"ratio is the length over the training length, positive and finite; got {ratio!r}.")
    return (0.1 * math.log(max(ratio, 1)) + 1) ** -2


class _EntropyMeter:
    """Measures one statistic at given temperatures: [heads] for each layer, or their mean as [1]."""

    def __init__(
        self, model: nn.Module, run: RunBatch, statistic: str, per: str, include: Patterns, exclude: Patterns
    ) -> None:
        if per not in ("layer", "head"):
            raise ValueError(f'per must be "layer" or "head", got {per!r}.')
        self.model, self.run, self.statistic, self.per = model, run, statistic, per
        self.include, self.exclude = include, exclude

    def read(self, batches: list[Any], tau: float | ByLayer) -> dict[str, Tensor]:
        accumulator = StatsAccumulator()
        with (
            trial(self.model),
            attention_temperature(self.model, tau),
            intercept(
                self.model,
                include=self.include,
                exclude=self.exclude,
                observe=accumulator.observe,
                miss=accumulator.miss,
            ),
        ):
            for batch in batches:
                self.run(batch)
        if problems := accumulator.problems(self.model):
            raise ValueError(problems[0])
        found = {}
        for name, stats in accumulator.stats().items():
            heads = getattr(stats, self.statistic)
            if heads is None or not heads.isfinite().all():
                raise ValueError(
                    f"The entropy of {name!r} is undefined on these batches: it is not finite, or no query "
                    "sees two keys. Pass other batches, or leave the layer out with exclude=."
                )
            found[name] = (heads if self.per == "head" else heads.mean(0, keepdim=True)).cpu().double()
        return found


def _solve(
    meter: _EntropyMeter, batches: list[Any], found: dict[str, Tensor], wanted: dict[str, Tensor]
) -> ByLayer:
    """Take secant steps in ln τ, for all layers in each pass, until each has the ``wanted`` entropy.

    A layer's entropy also moves with the temperatures before it, so no bracket stays valid; instead each
    value has its own step limit, which halves when it overshoots and grows while it falls short.
    """
    sizes = {name: len(values) for name, values in found.items()}

    def gap(values: dict[str, Tensor]) -> Tensor:
        return torch.cat([values[name] - wanted[name] for name in sizes])

    def temperatures(logs: Tensor) -> ByLayer:
        parts = zip(sizes, logs.exp().split(list(sizes.values())), strict=True)
        return {name: part.tolist() if meter.per == "head" else part.item() for name, part in parts}

    error = gap(found)
    logs, max_step = torch.zeros_like(error), torch.ones_like(error)
    slope = torch.full_like(error, 1.0 if meter.statistic == "entropy" else 0.3)
    for _ in range(_MAX_PASSES):
        if error.abs().max() <= _TOLERANCE:
            break
        step = (logs + (-error / slope).clamp(-max_step, max_step)).clamp(-_MAX_LOG_TAU, _MAX_LOG_TAU) - logs
        logs = logs + step
        before, error = error, gap(meter.read(batches, temperatures(logs)))
        secant = ((error - before) / step).nan_to_num(0.0)
        slope = secant.clamp(slope / 3, slope * 3).where(step.abs() > 1e-3, slope).clamp(min=1e-4)
        max_step = torch.where(error * before < 0, max_step / 2, max_step * 1.5).clamp(0.05, 2.0)
    if error.abs().max() > _COARSE_TOLERANCE:
        worst = int(error.abs().argmax())
        name, head = [(name, head) for name, size in sizes.items() for head in range(size)][worst]
        goal = float(wanted[name][head])
        raise ValueError(
            f"No temperature was found that gives {f'head {head} of ' if meter.per == 'head' else ''}"
            f"{name!r} an entropy of {goal:.3f}: it ended at {goal + error[worst]:.3f}, at temperature "
            f"{logs[worst].exp():.3g}. Equal keys hold entropy up and position biases hold it down. "
            "Aim closer to the present entropy, or leave the layer out with exclude=."
        )
    return temperatures(logs)
