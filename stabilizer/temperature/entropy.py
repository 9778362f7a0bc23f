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
from .dial import attention_temperature
from .trials import Run, calling, collect, trial

_TOLERANCE = 0.002  # in the target's unit
_COARSE_TOLERANCE = 0.01  # accepted in the end, as half precision can do no better
_PASSES = 40
_LIMIT = math.log(1e6)

ByLayer = dict[str, float | list[float]]


def for_entropy(
    model: nn.Module,
    batches: Iterable[Any],
    target: float,
    *,
    per: Literal["layer", "head"] = "layer",
    run: Run | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> ByLayer:
    """Temperatures by layer at which normalised entropy on these batches is ``target``, between 0 and 1.

    ``per="layer"`` sets the mean of each layer's heads, and ``per="head"`` every head. ``run(batch)`` calls
    the model; by default as ``model(**batch)`` for a mapping, else ``model(batch)``.
    """
    if not isinstance(target, Real) or not 0 < target < 1:
        raise ValueError(f"target is a normalised entropy, above 0 and below 1 (uniform); got {target!r}.")
    probe = _Probe(model, calling(model, run), "normalized_entropy", per, include, exclude)
    batches = collect(batches)
    found = probe.read(batches, 1.0)
    return _solve(probe, batches, found, {name: torch.full_like(x, target) for name, x in found.items()})


def for_length(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    reference: Iterable[Any],
    per: Literal["layer", "head"] = "layer",
    run: Run | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> ByLayer:
    """Temperatures by layer that give long ``batches`` the entropy, in nats, of ``reference`` at 1.

    ``reference`` holds batches of the training length. The options are those of ``for_entropy``.
    """
    probe = _Probe(model, calling(model, run), "entropy", per, include, exclude)
    batches, reference = collect(batches), collect(reference, "reference")
    wanted, found = probe.read(reference, 1.0), probe.read(batches, 1.0)
    if different := sorted(wanted.keys() ^ found.keys()):
        raise ValueError(f"{different[0]!r} runs on only one of batches and reference. Add it to exclude=.")
    return _solve(probe, batches, found, wanted)


def yarn(ratio: float) -> float:
    """YaRN's temperature for sequences ``ratio`` times the training length: 1 / (0.1 ln ratio + 1)².

    >>> round(yarn(8), 4), yarn(0.5)
    (0.6853, 1.0)
    """
    if not 0 < ratio < math.inf:
        raise ValueError(f"ratio is the length over the training length, positive and finite; got {ratio!r}.")
    return (0.1 * math.log(max(ratio, 1)) + 1) ** -2


class _Probe:
    """Measures one statistic at given temperatures: [heads] for each layer, or their mean as [1]."""

    def __init__(
        self, model: nn.Module, run: Run, statistic: str, per: str, include: Patterns, exclude: Patterns
    ) -> None:
        if per not in ("layer", "head"):
            raise ValueError(f'per must be "layer" or "head", got {per!r}.')
        self.model, self.run, self.statistic, self.per = model, run, statistic, per
        self.include, self.exclude = include, exclude

    def read(self, batches: list[Any], tau: float | ByLayer) -> dict[str, Tensor]:
        tally = StatsAccumulator()
        with (
            trial(self.model),
            attention_temperature(self.model, tau),
            intercept(
                self.model, include=self.include, exclude=self.exclude, observe=tally.observe, miss=tally.miss
            ),
        ):
            for batch in batches:
                self.run(batch)
        if problems := tally.problems(self.model):
            raise ValueError(problems[0])
        found = {}
        for name, stats in tally.stats().items():
            heads = getattr(stats, self.statistic)
            if heads is None or not heads.isfinite().all():
                raise ValueError(
                    f"The entropy of {name!r} is undefined on these batches: it is not finite, or no query "
                    "sees two keys. Pass other batches, or leave the layer out with exclude=."
                )
            found[name] = (heads if self.per == "head" else heads.mean(0, keepdim=True)).cpu().double()
        return found


def _solve(probe: _Probe, batches: list[Any], found: dict[str, Tensor], wanted: dict[str, Tensor]) -> ByLayer:
    """Secant steps in ln τ, for all layers in each pass.

    A layer's entropy also moves with the temperatures before it, so no bracket stays valid; instead each
    value has its own step limit, which halves when it overshoots and grows while it falls short.
    """
    sizes = {name: len(values) for name, values in found.items()}

    def gap(values: dict[str, Tensor]) -> Tensor:
        return torch.cat([values[name] - wanted[name] for name in sizes])

    def temperatures(logs: Tensor) -> ByLayer:
        parts = zip(sizes, logs.exp().split(list(sizes.values())), strict=True)
        return {name: part.tolist() if probe.per == "head" else part.item() for name, part in parts}

    error = gap(found)
    logs, reach = torch.zeros_like(error), torch.ones_like(error)
    slope = torch.full_like(error, 1.0 if probe.statistic == "entropy" else 0.3)
    for _ in range(_PASSES):
        if error.abs().max() <= _TOLERANCE:
            break
        step = (logs + (-error / slope).clamp(-reach, reach)).clamp(-_LIMIT, _LIMIT) - logs
        logs = logs + step
        before, error = error, gap(probe.read(batches, temperatures(logs)))
        secant = ((error - before) / step).nan_to_num(0.0)
        slope = secant.clamp(slope / 3, slope * 3).where(step.abs() > 1e-3, slope).clamp(min=1e-4)
        reach = torch.where(error * before < 0, reach / 2, reach * 1.5).clamp(0.05, 2.0)
    if error.abs().max() > _COARSE_TOLERANCE:
        worst = int(error.abs().argmax())
        name, head = [(name, head) for name, size in sizes.items() for head in range(size)][worst]
        goal = float(wanted[name][head])
        raise ValueError(
            f"No temperature was found that gives {f'head {head} of ' if probe.per == 'head' else ''}"
            f"{name!r} an entropy of {goal:.3f}: it ended at {goal + error[worst]:.3f}, at temperature "
            f"{logs[worst].exp():.3g}. Equal keys hold entropy up and position biases hold it down. "
            "Aim closer to the present entropy, or leave the layer out with exclude=."
        )
    return temperatures(logs)
