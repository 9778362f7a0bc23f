"""A running model to one ``Sample`` every few steps.

A sampled step's numbers stay on the device until it ends. They then reach the host in one transfer, and are
pooled over the ranks, so that every rank judges the same sample. Other steps only keep their loss.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..capture import intercept, keep_compiled
from ..distributed import KeyedAllReduce, Placement, is_distributed, is_first_rank, reshard
from ..loggers.console import Warnings, log_message
from ..measuring import StatsAccumulator
from ..module_names import all_names
from ..qk_clip import Clipping
from ..records import AttentionCall, Sample, non_finite_heads
from ..reparam import spectral_norms
from ..stats.signals import Probe, probe, signal_totals
from .finite import FiniteCheck
from .losses import NAN_STREAK, Losses
from .options import Options
from .pooling import UNREAD, Pooled, Readings, entries_of, pooled

_MAX_QUERIES = 256  # per sequence


class Sampler:
    def __init__(
        self, placement: Placement, options: Options, warnings: Warnings, clipping: Clipping | None
    ) -> None:
        model, self._placement, self._pool = placement.model, placement, KeyedAllReduce()
        self._include, self._exclude = placement.own_patterns(options.include, options.exclude)
        self.fresh = True  # a run's first step is sampled, whatever its number
        self.losses = Losses()
        self._finite, self._check_pool = FiniteCheck(model), KeyedAllReduce()
        self._nan_batches = 0  # sampled in a row, whose attention was not finite although the weights were
        self._model, self._options, self._warnings = model, options, warnings
        self._clipping = clipping
        self._tally: StatsAccumulator | None = None
        self._began = 0  # the tally
        self._weights: Probe | None = None  # as they were then
        self._compared = not is_distributed()  # the layers' weights, between ranks
        self._learned: dict[Any, Any] = {}

    def is_due(self, step: int) -> bool:
        retry = 0 < self._nan_batches < NAN_STREAK
        return self.fresh or retry or step % self._options.every_n_steps == 0

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        options = self._options
        if self._tally is None:
            with self._warnings.guard("find out how the model is sharded"):
                self._placement.survey()
            most = _MAX_QUERIES if self._clipping is None else None  # a clip needs the true maximum
            self._tally = StatsAccumulator(max_queries=most, phase=step // options.every_n_steps)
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
            self.losses.add(loss)

    def take(self, step: int, lr: Tensor | float | None) -> Sample | None:
        """End a sampled step. Every rank must call it, whatever it saw.

        Returns None for a bad batch that has done no harm. The next step is then sampled in its place.
        """
        readings, own = Readings(self._tally or StatsAccumulator(), self.losses, lr), UNREAD
        self._tally = None
        with self._warnings.guard("measure the weights' update"):
            before, self._weights = self._weights, None
            if (totals := signal_totals(before, before and self._probe())) is not None:
                readings.signals = {matrix[:2]: sums for matrix, sums in zip(*totals, strict=True)}
        if self._options.log_spectral_norms:
            with self._warnings.guard("measure spectral norms"):
                readings.norms = spectral_norms(self._model)
        readings.weights = self._tensors_to_check(buffers=True)
        with self._warnings.guard("read the statistics"):
            if not self._compared:
                seen = {layer: self._placement.witness(layer) for layer in readings.tally.totals}
                readings.witnesses = {layer: some for layer, some in seen.items() if some is not None}
            own = entries_of(readings, self._placement)
        whole, self._compared = pooled(step, self._pool.reduce(own)), True
        if own is not UNREAD:  # or this rank has said why it has nothing
            self._introduce(whole)
        if self._is_harmless_nan(whole.sample):
            return None
        self.fresh = False
        self.losses.mark_sampled()
        return whole.sample

    def check(self, step: int, lr: Tensor | float | None, *, all_ranks: bool) -> Sample:
        """A sample without attention: the weights as they are, and the loss since the last sample.

        It changes nothing. Without ``all_ranks`` it sends nothing, and reads only what replicas have alike.
        """
        readings, own = Readings(losses=self.losses if all_ranks else Losses(), lr=lr), UNREAD
        readings.weights = self._tensors_to_check(buffers=all_ranks)
        with self._warnings.guard("check the weights"):
            own = entries_of(readings, self._placement)
        return pooled(step, self._check_pool.reduce(own) if all_ranks else own).sample

    def _tensors_to_check(self, *, buffers: bool) -> dict[str, Tensor] | None:
        """Replicas take their buffers from the first rank, which also saves them."""
        with self._warnings.guard("check the weights"):
            return self._finite.tensors(buffers=buffers and (is_first_rank() or self._placement.is_split))
        return None

    def _is_harmless_nan(self, sample: Sample) -> bool:
        """Whether attention was NaN for one batch's fault. A step on it would have made the weights NaN."""
        is_nan = sample.non_finite_weights == () and any(map(non_finite_heads, sample.layers.values()))
        self._nan_batches = self._nan_batches + 1 if is_nan else 0
        if self._nan_batches == 1 and is_first_rank():
            log_message(
                f"Step {sample.step}: attention is NaN or infinite for this batch, and the weights are "
                "unharmed. The next step is sampled in its place.",
                logging.INFO,
            )
        return 0 < self._nan_batches < NAN_STREAK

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

    def _introduce(self, whole: Pooled) -> None:
        tally = whole.tally
        if whole.unlike:
            self._warnings.warn(
                f"The ranks hold different weights for {whole.unlike[0]!r}, which are pooled as "
                "one layer. If they are different heads, pass tensor_parallel= to AttentionMonitor. If they "
                "are different layers, pass it your PipelineStage objects as the model."
            )
        measured = len(tally.totals) - len(tally.misses)
        if measured and is_first_rank() and self._warnings.first_time("found"):
            log_message(f"Watching {measured} attention layer{'s' * (measured > 1)}.", logging.INFO)
        for problem in tally.problems(self._model):
            self._warnings.warn(problem)
