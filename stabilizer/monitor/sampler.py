"""A running model to one ``Sample`` every few steps.

A sampled step's numbers stay on the device until it ends. They then reach the host in one transfer, and are
pooled over the ranks, so that every rank judges the same sample. Other steps only keep their loss.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..capture.compiled import keep_compiled
from ..capture.names import all_names
from ..capture.session import intercept
from ..dtensors import is_dtensor, reshard
from ..measuring import Tally
from ..ranks import Entry, Pool, is_alone, is_first_rank
from ..records import AttentionCall, Sample, loss_noise
from ..reparam import spectral_norms
from ..report.console import Warnings, say
from ..stats.signals import Probe, by_block, probe, signal_totals
from .clipping import Clipping
from .options import Options
from .placement import Placement
from .pooling import MAX_LOSSES, Readings, entries_of, pooled

_MAX_QUERIES = 256  # per sequence


class Sampler:
    def __init__(
        self, placement: Placement, options: Options, warnings: Warnings, clipping: Clipping | None
    ) -> None:
        model, self._placement, self._pool = placement.model, placement, Pool()
        self._include, self._exclude = placement.own_patterns(options.include, options.exclude)
        self.fresh = True  # a run's first step is sampled, whatever its number
        self.loss_sum: Tensor | float = 0.0  # since the last sample
        self.loss_count = 0
        self.losses: deque[Tensor | float] = deque(maxlen=MAX_LOSSES)  # from the last sampled step on
        self._model, self._options, self._warnings = model, options, warnings
        self._clipping = clipping
        self._tally: Tally | None = None
        self._began = 0  # the tally
        self._weights: Probe | None = None  # as they were then
        self._compared = is_alone()  # the layers' weights, between ranks
        self._learned: dict[Any, Any] = {}

    def is_due(self, step: int) -> bool:
        return self.fresh or step % self._options.every_n_steps == 0

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        options = self._options
        if self._tally is None:
            with self._warnings.guard("find out how the model is sharded"):
                self._placement.survey()
            most = _MAX_QUERIES if self._clipping is None else None  # a clip needs the true maximum
            self._tally = Tally(max_queries=most, phase=step // options.every_n_steps)
            self._began, self._weights = step, self._probe()
        elif step > self._began + options.every_n_steps:
            self._warnings.warn("stabilizer judges nothing unless monitor.update(step) follows every step.")
        with ExitStack() as stack:
            with self._warnings.guard("attach to the model"):
                stack.enter_context(keep_compiled)
                stack.enter_context(
                    intercept(
                        self._model,
                        include=self._include,
                        exclude=self._exclude,
                        observe=self._observe,
                        miss=self._tally.miss,
                        learned=self._learned,
                        leave=None if self._clipping is None else self._clipping.leave,
                    )
                )
            yield

    def add_loss(self, loss: Tensor | float) -> None:
        if not self._placement.has_loss:  # loops pass a placeholder on the earlier stages
            return
        with self._warnings.guard("read the loss"):
            value: Any = loss.detach().float().mean() if isinstance(loss, Tensor) else float(loss)
            value = value.full_tensor().clone() if is_dtensor(value) else value  # as from `loss_parallel`
            self.loss_sum, self.loss_count = self.loss_sum + value, self.loss_count + 1
            self.losses.append(value)

    def take(self, step: int, lr: Tensor | float | None) -> Sample:
        """End a sampled step. Every rank must call it, whatever it saw."""
        readings = Readings(self._tally or Tally(), self.loss_sum, self.loss_count, list(self.losses), lr)
        self.fresh, self._tally, self.loss_sum, self.loss_count = False, None, 0.0, 0
        self.losses = deque(readings.losses[-1:], maxlen=MAX_LOSSES)
        own: dict[Any, Entry] = {}
        with self._warnings.guard("measure the weights' update"):
            before, self._weights = self._weights, None
            if (totals := signal_totals(before, before and self._probe())) is not None:
                readings.signals = {matrix[:2]: sums for matrix, sums in zip(*totals, strict=True)}
        if self._options.log_spectral_norms:
            with self._warnings.guard("measure spectral norms"):
                readings.norms = spectral_norms(self._model)
        with self._warnings.guard("read the statistics"):
            if not self._compared:
                seen = {layer: self._placement.witness(layer) for layer in readings.tally.totals}
                readings.witnesses = {layer: some for layer, some in seen.items() if some is not None}
            own = entries_of(readings, self._placement)
        whole, self._compared = pooled(own, self._pool), True
        if own:  # or this rank has said why it has nothing
            self._introduce(whole)
        return Sample(
            step=step,
            layers=whole.tally.stats(),
            loss=float(whole.loss_sum) / whole.loss_count if whole.loss_count else None,
            lr=None if whole.lr is None else float(whole.lr),
            spectral_norms={name: float(norm) for name, norm in whole.norms.items()},
            signals=by_block(whole.signals),
            loss_noise=loss_noise(whole.losses),
        )

    def _observe(self, layer: str, call: AttentionCall) -> None:
        assert self._tally is not None
        self._tally.observe(layer, call, layer_heads=call.shape[1] * self._placement.share(layer).of)
        if self._clipping is not None:
            self._clipping.notice(layer)

    def _probe(self) -> Probe | None:
        with self._warnings.guard("measure the weights' update"):
            reshard(self._model)
            return probe(self._model, all_names(self._model)[0])
        return None

    def _introduce(self, readings: Readings) -> None:
        tally = readings.tally
        if readings.unlike:
            self._warnings.warn(
                f"The ranks hold different weights for {readings.unlike[0]!r}, which are pooled as "
                "one layer. If they are different heads, pass tensor_parallel= to AttentionMonitor. If they "
                "are different layers, pass it your PipelineStage objects as the model."
            )
        measured = len(tally.totals) - len(tally.misses)
        if measured and is_first_rank() and self._warnings.first_time("found"):
            say(f"Watching {measured} attention layer{'s' * (measured > 1)}.", logging.INFO)
        for problem in tally.problems(self._model):
            self._warnings.warn(problem)
