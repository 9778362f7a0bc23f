"""A running model to one ``Sample`` every few steps.

A sampled step's numbers stay on the device until it ends. They then reach the host in one transfer, and are
pooled over the ranks, so that every rank judges the same sample. Other steps only keep their loss.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import intercept, keep_compiled
from ..detect import NAN_STREAK_STEPS
from ..distributed import KeyedAllReduce, Placement, is_distributed, is_first_rank
from ..gradients import LossScale
from ..loggers.console import Warnings, log_message
from ..measuring import StatsAccumulator
from ..qk_clip import QKClip
from ..records import AttentionCall, Sample, non_finite_heads
from ..reparam import spectral_norms
from ..signals import SIGNALS, Key, Signal
from .finite import FiniteCheck
from .losses import Losses, finite_mean
from .options import Options
from .pooling import UNREAD, Pooled, Readings, entries_of, pooled, step_means

_MAX_QUERIES = 256  # per sequence

StepValues = dict[Any, list[float]]


class Sampler:
    """Attaches to the model on sampled steps, and turns what it sees there into samples."""

    def __init__(
        self,
        placement: Placement,
        options: Options,
        warnings: Warnings,
        clipping: QKClip | None,
        loss_scale: LossScale,
    ) -> None:
        model, self._placement, self._pool = placement.model, placement, KeyedAllReduce()
        self._include, self._exclude = placement.own_patterns(options.include, options.exclude)
        self.is_first = True  # a run's first step is sampled, whatever its number
        self.losses = Losses()
        self._finite, self._check_pool = FiniteCheck(model), KeyedAllReduce()
        self._bad_batches = 0  # sampled in a row, that were skipped, or had NaN attention with finite weights
        self._model, self._options, self._warnings = model, options, warnings
        self._clipping = clipping
        self._attention: StatsAccumulator | None = None
        self._began = 0  # the step that is being sampled
        self._signals = [signal(model) for signal in SIGNALS]
        for signal in self._signals:
            signal.placement, signal.loss_scale = placement, loss_scale
        self._readers: dict[int, list[Signal]] = {}  # of each module's output in this step, by its id
        self._autocast: tuple[str, torch.dtype] | None = None  # under which attention has run
        self._has_compared_ranks = not is_distributed()  # whether they hold the same weights for each layer
        self._compiled_sites: dict[Any, Any] = {}

    def is_due(self, step: int) -> bool:
        retry = 0 < self._bad_batches < NAN_STREAK_STEPS
        return self.is_first or retry or step % self._options.every_n_steps == 0

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        options = self._options
        if self._attention is None:
            with self._warnings.guard("find out how the model is sharded"):
                self._placement.inspect_sharding()
            most = _MAX_QUERIES if self._clipping is None else None  # a clip needs the true maximum
            self._attention = StatsAccumulator(max_queries=most, phase=step // options.every_n_steps)
            self._began, self._readers = step, defaultdict(list)
            for signal in self._signals:
                with self._guard_signal(signal):
                    signal.before_step()
                    for key in set(map(id, signal.modules())):
                        self._readers[key].append(signal)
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
                        miss=self._attention.miss,
                        compiled_sites=self._compiled_sites,
                        after_forward=None if self._clipping is None else self._clipping.after_forward,
                        outputs=dict.fromkeys(self._readers, self._read_output),
                    )
                )
            for signal in self._signals:
                with self._guard_signal(signal):
                    stack.enter_context(signal.watch())
            yield

    def autocast(self) -> AbstractContextManager[object]:
        """Return the autocast that the model has run under, for a loss function that leaves it out."""
        return (
            nullcontext() if self._autocast is None else torch.autocast(*self._autocast, cache_enabled=False)
        )

    def own_loss(self, loss: Tensor | float | None) -> Tensor | float | None:
        """Return a step's loss as one number, which stays on its device."""
        if loss is not None and self._placement.has_loss:  # loops pass a placeholder on the earlier stages
            with self._warnings.guard("read the loss"):
                return finite_mean(loss) if isinstance(loss, Tensor) else float(loss)
        return None

    def take(
        self, step: int, lr: Tensor | float | None, update_scale: Tensor | None, steps: Mapping[Any, Any]
    ) -> tuple[Sample, StepValues, StepValues]:
        """End a sampled step. Every rank must call it, whatever it saw, and then `accept`.

        Returns the sample, the ranks' means of ``steps``, and this rank's own values of those.
        """
        readings, own = Readings(self._attention or StatsAccumulator(), self.losses, lr), UNREAD
        self._attention, readings.update_scale, readings.steps = None, update_scale, steps
        for number, signal in enumerate(self._signals):
            with self._guard_signal(signal):
                readings.signals |= {(number, key): sums for key, sums in signal.sums().items()}
        if self._options.log_spectral_norms:
            with self._warnings.guard("measure spectral norms"):
                readings.norms = spectral_norms(self._model)
        readings.weights = self._tensors_to_check(buffers=True)
        with self._warnings.guard("read the statistics"):
            if not self._has_compared_ranks:
                seen = {layer: self._placement.weight_checksum(layer) for layer in readings.attention.totals}
                readings.checksums = {layer: some for layer, some in seen.items() if some is not None}
            own = entries_of(readings, self._placement)
        whole, self._has_compared_ranks = pooled(step, self._pool.reduce(own)), True
        if own is not UNREAD:  # or this rank has said why it has nothing
            self._report_coverage(whole)
        sample = replace(whole.sample, signals=self._signal_values(whole.signal_sums))
        return sample, whole.steps, step_means(own)

    def accept(self, sample: Sample, *, was_skipped: bool) -> bool:
        """Return False for a bad batch that has done no harm. The next step is then sampled in its place."""
        if sample.non_finite_steps:
            self._bad_batches = 0
        elif was_skipped and sample.non_finite_weights == ():
            self._bad_batches += 1
            return False
        elif self._is_harmless_nan(sample):
            return False
        self.is_first = False
        self.losses.mark_sampled()
        return True

    def pool_steps(self, steps: Mapping[Any, Any]) -> tuple[StepValues, StepValues]:
        """Pool ``steps`` as `take` does, without a sample. Every rank must call it."""
        own = UNREAD
        with self._warnings.guard("read the loss"):
            own = entries_of(Readings(steps=steps), self._placement)
        return step_means(self._check_pool.reduce(own)), step_means(own)

    def check(self, step: int, lr: Tensor | float | None, *, all_ranks: bool) -> Sample:
        """Take a sample without attention: the weights as they are, and the loss since the last sample.

        It changes nothing. Without ``all_ranks`` it sends nothing, and reads only what replicas have alike.
        """
        readings, own = Readings(losses=self.losses if all_ranks else Losses(), lr=lr), UNREAD
        readings.weights = self._tensors_to_check(buffers=all_ranks)
        with self._warnings.guard("check the weights"):
            own = entries_of(readings, self._placement)
        return pooled(step, self._check_pool.reduce(own) if all_ranks else own).sample

    def _tensors_to_check(self, *, buffers: bool) -> dict[str, Tensor] | None:
        """Return those to check for NaN. Replicas take their buffers from the first rank."""
        with self._warnings.guard("check the weights"):
            return self._finite.tensors(buffers=buffers and (is_first_rank() or self._placement.is_split))
        return None

    def _is_harmless_nan(self, sample: Sample) -> bool:
        """Return whether attention was NaN by the batch's fault. A step on it would have spread the NaN."""
        is_nan = sample.non_finite_weights == () and any(map(non_finite_heads, sample.layers.values()))
        self._bad_batches = self._bad_batches + 1 if is_nan else 0
        if self._bad_batches == 1 and is_first_rank():
            log_message(
                f"Step {sample.step}: attention is NaN or infinite for this batch, and the weights are "
                "unharmed. The next step is sampled in its place.",
                logging.INFO,
            )
        return 0 < self._bad_batches < NAN_STREAK_STEPS

    def _observe(self, layer: str, call: AttentionCall) -> None:
        assert self._attention is not None
        self._attention.observe(layer, call, layer_heads=call.shape[1] * self._placement.share(layer).of)
        if self._clipping is not None:
            self._clipping.note_attention(layer)
        device = next(x for x in (call.query, call.scores) if x is not None).device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            self._autocast = device, torch.get_autocast_dtype(device)

    def _read_output(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        for signal in self._readers[id(module)]:
            with self._guard_signal(signal):
                signal.after_forward(module, args, kwargs, output)

    def _signal_values(self, sums: dict[tuple[int, Key], list[float]]) -> dict[str, dict[str, float]]:
        values: dict[str, dict[str, float]] = {}
        for number, signal in enumerate(self._signals):
            with self._guard_signal(signal):
                values |= signal.values({key: own for (owner, key), own in sums.items() if owner == number})
        return values

    def _guard_signal(self, signal: Signal) -> AbstractContextManager[None]:
        return self._warnings.guard(f"measure {' and '.join(signal.names)}")

    def _report_coverage(self, whole: Pooled) -> None:
        """Say, each thing once, how many layers are watched and which could not be measured."""
        attention = whole.attention
        if whole.differing_layers:
            self._warnings.warn(
                f"The ranks hold different weights for {whole.differing_layers[0]!r}, which are pooled as "
                "one layer. If they are different heads, pass tensor_parallel= to AttentionMonitor. If they "
                "are different layers, pass it your PipelineStage objects as the model."
            )
        measured = len(attention.totals) - len(attention.misses)
        if measured and is_first_rank() and self._warnings.first_time("found"):
            log_message(f"Watching {measured} attention layer{'s' * (measured > 1)}.", logging.INFO)
        for problem in attention.problems(self._model):
            self._warnings.warn(problem)
