"""A running model to one ``Sample`` every few steps.

A sampled step's numbers stay on the device until it ends. They then reach the host in one transfer, and are
pooled over the ranks, so that every rank judges the same sample. Other steps only keep their loss.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.compiled import keep_compiled
from ..capture.names import all_names, module_names
from ..capture.session import intercept
from ..measuring import Tally
from ..ranks import gather, is_first_rank
from ..records import Sample, loss_noise
from ..reparam import spectral_norms
from ..report.console import Warnings, say
from ..stats.signals import Probe, by_block, probe, signal_totals
from .options import Options

_MAX_QUERIES = 256  # per sequence
_MAX_LOSSES = 64  # of single steps, from which the loss's noise is read


@dataclass
class _Readings:
    """What one rank holds for a sample."""

    tally: Tally = field(default_factory=Tally)
    loss_sum: Tensor | float = 0.0
    loss_count: int = 0
    losses: list[Any] = field(default_factory=list)  # of the latest steps
    lr: Tensor | float | None = None
    norms: dict[str, Tensor] = field(default_factory=dict)
    signals: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # sums, by module and parameter


class Sampler:
    def __init__(self, model: nn.Module, options: Options, warnings: Warnings) -> None:
        module_names(model, options.include, options.exclude)  # a mistyped pattern fails now
        self.fresh = True  # a run's first step is sampled, whatever its number
        self.loss_sum: Tensor | float = 0.0  # since the last sample
        self.loss_count = 0
        self.losses: deque[Tensor | float] = deque(maxlen=_MAX_LOSSES)  # from the last sampled step on
        self._model, self._options, self._warnings = model, options, warnings
        self._tally: Tally | None = None
        self._began = 0  # the tally
        self._weights: Probe | None = None  # as they were then
        self._learned: dict[Any, Any] = {}

    def is_due(self, step: int) -> bool:
        return self.fresh or step % self._options.every_n_steps == 0

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        options = self._options
        if self._tally is None:
            self._tally = Tally(max_queries=_MAX_QUERIES, phase=step // options.every_n_steps)
            self._began, self._weights = step, self._probe()
        elif step > self._began + options.every_n_steps:
            self._warnings.warn("stabilizer judges nothing unless monitor.update(step) follows every step.")
        with ExitStack() as stack:
            with self._warnings.guard("attach to the model"):
                stack.enter_context(keep_compiled)
                stack.enter_context(
                    intercept(
                        self._model,
                        include=options.include,
                        exclude=options.exclude,
                        observe=self._tally.observe,
                        miss=self._tally.miss,
                        learned=self._learned,
                    )
                )
            yield

    def add_loss(self, loss: Tensor | float) -> None:
        with self._warnings.guard("read the loss"):
            value = loss.detach().float().mean() if isinstance(loss, Tensor) else float(loss)
            self.loss_sum, self.loss_count = self.loss_sum + value, self.loss_count + 1
            self.losses.append(value)

    def take(self, step: int, lr: Tensor | float | None) -> Sample:
        """End a sampled step. Every rank must call it, whatever it saw."""
        readings = _Readings(self._tally or Tally(), self.loss_sum, self.loss_count, list(self.losses), lr)
        self.fresh, self._tally, self.loss_sum, self.loss_count = False, None, 0.0, 0
        self.losses = deque(readings.losses[-1:], maxlen=_MAX_LOSSES)
        own = _Readings()
        with self._warnings.guard("measure the weights' update"):
            before, self._weights = self._weights, None
            if (totals := signal_totals(before, before and self._probe())) is not None:
                readings.signals = {matrix[:2]: sums for matrix, sums in zip(*totals, strict=True)}
        if self._options.log_spectral_norms:
            with self._warnings.guard("measure spectral norms"):
                readings.norms = spectral_norms(self._model)
        with self._warnings.guard("read the statistics"):
            own = _to_host(readings)
        pooled = _pool(gather(own))  # as objects, because ranks may have run different layers
        self._introduce(pooled.tally)
        return Sample(
            step=step,
            layers=pooled.tally.stats(),
            loss=float(pooled.loss_sum) / pooled.loss_count if pooled.loss_count else None,
            lr=None if pooled.lr is None else float(pooled.lr),
            spectral_norms={name: float(norm) for name, norm in pooled.norms.items()},
            signals=by_block(pooled.signals),
            loss_noise=loss_noise(pooled.losses),
        )

    def _probe(self) -> Probe | None:
        with self._warnings.guard("measure the weights' update"):
            return probe(self._model, all_names(self._model)[0])
        return None

    def _introduce(self, tally: Tally) -> None:
        measured = len(tally.totals) - len(tally.misses)
        if measured and is_first_rank() and self._warnings.first_time("found"):
            say(f"Watching {measured} attention layer{'s' * (measured > 1)}.", logging.INFO)
        for problem in tally.problems(self._model):
            self._warnings.warn(problem)


def _to_host(readings: _Readings) -> _Readings:
    totals = {name: t for name, t in readings.tally.totals.items() if t is not None}
    numbers = [readings.loss_sum, readings.lr, *readings.losses]
    tensors = [*totals.values(), *readings.norms.values(), *readings.signals.values()]
    fetched = iter(_fetch([*tensors, *(n for n in numbers if isinstance(n, Tensor))]))
    tally = Tally()
    tally.totals = readings.tally.totals | {name: next(fetched) for name in totals}
    tally.misses = readings.tally.misses
    norms = {name: next(fetched) for name in readings.norms}
    signals = {name: next(fetched) for name in readings.signals}
    loss_sum, lr, *losses = (float(next(fetched)) if isinstance(n, Tensor) else n for n in numbers)
    return _Readings(tally, loss_sum or 0.0, readings.loss_count, losses, lr, norms, signals)


def _fetch(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    device = tensors[0].device
    flat = torch.cat([tensor.detach().flatten().to(device, torch.float32) for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).clone() for part, tensor in zip(parts, tensors, strict=True)]


def _pool(parts: list[_Readings]) -> _Readings:
    latest_first = zip(*(reversed(part.losses) for part in parts if part.losses), strict=False)
    pooled = _Readings(losses=[sum(step) / len(step) for step in latest_first][::-1], lr=parts[0].lr)
    for part in parts:
        pooled.loss_sum += part.loss_sum
        pooled.loss_count += part.loss_count
        pooled.norms = part.norms | pooled.norms
        pooled.signals |= {name: sums + pooled.signals.get(name, 0) for name, sums in part.signals.items()}
        for layer, totals in part.tally.totals.items():
            if totals is None:
                pooled.tally.miss(layer, part.tally.misses[layer])
            else:
                pooled.tally.add(layer, totals)
    return pooled
