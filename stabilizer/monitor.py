"""The framework-free monitor: it joins capture, statistics, detection and reporting."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .capture.compiled import keep_compiled, running_uncompiled
from .capture.session import intercept, module_names
from .detect import Detector
from .measuring import Tally
from .patterns import Patterns
from .records import AttentionCall, Event, Sample
from .report.console import log
from .report.scalars import scalars
from .sampling import Readings, pool

_MAX_QUERIES = 256  # per sequence
_MAX_EVENTS = 1000
_FORMAT = 1
_UNCOMPILED = (
    "stabilizer runs this model's compiled code uncompiled on sampled steps, which rounds differently, "
    "draws other dropout masks and needs more memory. To keep training bit-identical, compile a submodule "
    "of the watched model that takes only tensors: self.net = torch.compile(self.net)."
)

LogScalars = Callable[[dict[str, float], int], None]


def check_interval(every_n_steps: int) -> None:
    if isinstance(every_n_steps, bool) or not isinstance(every_n_steps, int) or every_n_steps < 1:
        raise ValueError(f"every_n_steps must be a whole number of at least 1, got {every_n_steps!r}.")


def check_format(state: dict[str, Any]) -> None:
    if state.get("format") != _FORMAT:
        raise ValueError(
            f"This monitor state has format {state.get('format')!r}, and this version of stabilizer "
            f"reads format {_FORMAT}. Upgrade stabilizer."
        )


def events_from(state: dict[str, Any]) -> list[Event]:
    return [Event(**event | {"layers": tuple(event["layers"])}) for event in state.get("events", [])]


def current_lr(optimizers: Sequence[torch.optim.Optimizer]) -> Tensor | float | None:
    """The first optimizer's highest rate."""
    rates = [g["lr"] for o in optimizers[:1] for g in o.param_groups if g.get("lr") is not None]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]
    return torch.stack(tensors).max() if tensors else max(rates, default=None)


class AttentionMonitor:
    """Watches attention in any training loop.

    ::

        monitor = AttentionMonitor(model, writer=SummaryWriter())
        for step, batch in enumerate(loader):
            with monitor.watch(step):
                loss = model(batch)
                loss.backward()
            optimizer.step()
            monitor.update(step, loss=loss)

    Under ``torch.distributed`` every rank makes the same calls and gets the same events.

    Args:
        every_n_steps: Steps between samples. A run's first step is sampled too.
        include, exclude: Globs on module names.
        writer: A TensorBoard ``SummaryWriter``.
        log_heads: Also log each head's entropy.
        log_spectral_norms: Also log each linear layer's spectral norm.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        every_n_steps: int = 10,
        include: Patterns = None,
        exclude: Patterns = None,
        writer: Any = None,
        log_heads: bool = False,
        log_spectral_norms: bool = False,
    ) -> None:
        check_interval(every_n_steps)
        module_names(model, include, exclude)  # a mistyped pattern fails now, not in the middle of a run
        self.events: list[Event] = []
        self.latest: Sample | None = None
        self._model, self._every, self._include, self._exclude = model, every_n_steps, include, exclude
        self._log_heads, self._log_norms = log_heads, log_spectral_norms
        self._detector = Detector()
        self._fresh = True
        self._tally: Tally | None = None
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0
        self._said: set[str] = set()
        self._sinks: list[LogScalars] = []
        self._boards: list[Any] = []
        if writer is not None:
            if not hasattr(writer, "add_scalar"):
                raise TypeError(f"writer must be a TensorBoard SummaryWriter, got {type(writer).__name__}.")

            def log_scalars(values: dict[str, float], step: int) -> None:
                for tag, value in values.items():
                    writer.add_scalar(tag, value, step)

            self._connect([log_scalars], [writer])

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        """Put the forward and backward pass inside. With gradient accumulation, use it for each batch."""
        with ExitStack() as stack:
            if self._samples(step):
                if self._tally is None:
                    self._tally = Tally(max_queries=_MAX_QUERIES, phase=step // self._every)
                with self._guard("attach to the model"):
                    stack.enter_context(
                        intercept(
                            self._model,
                            include=self._include,
                            exclude=self._exclude,
                            observe=partial(self._observe, self._tally),
                            miss=self._tally.miss,
                        )
                    )
                    stack.enter_context(keep_compiled(self._model))
            yield

    def update(
        self, step: int, *, loss: Tensor | float | None = None, lr: Tensor | float | None = None
    ) -> list[Event]:
        """End a step, and return its events. Call it on every step; only sampled ones wait for the device."""
        if loss is not None:
            with self._guard("read the loss"):
                value = loss.detach().float().mean() if isinstance(loss, Tensor) else float(loss)
                self._loss_sum, self._loss_count = self._loss_sum + value, self._loss_count + 1
        if not self._samples(step):
            return []
        self._fresh = False
        own = Readings(Tally())
        with self._guard("read the statistics"):
            own = self._take_readings(lr)
        events: list[Event] = []
        with self._guard("judge the statistics"):
            readings = pool(own)  # reached on every rank, also after a failure above
            self.latest = Sample(
                step=step,
                layers=readings.tally.stats(),
                loss=float(readings.loss_sum) / readings.loss_count if readings.loss_count else None,
                lr=None if readings.lr is None else float(readings.lr),
                spectral_norms={name: float(norm) for name, norm in readings.norms.items()},
            )
            self._introduce(readings.tally)
            events = self._detector.update(self.latest)
            self._write(self.latest, eventful=bool(events))
        self._announce(events)
        return events

    def state_dict(self) -> dict[str, Any]:
        """The detector's history and the events, as plain values that ``weights_only`` loading accepts."""
        return {
            "format": _FORMAT,
            "detector": self._detector.state_dict(),
            "events": [asdict(event) for event in self.events],
            "loss": [float(self._loss_sum), self._loss_count],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format(state)
        events = events_from(state)
        self._detector.load_state_dict(state["detector"])
        self.events[:] = events
        self._loss_sum, self._loss_count = state["loss"]
        self._fresh = False

    def _samples(self, step: int) -> bool:
        return self._fresh or step % self._every == 0

    def _observe(self, tally: Tally, layer: str, call: AttentionCall) -> None:
        tally.observe(layer, call)
        if self._first_time(f"compiled {layer}") and running_uncompiled():
            self._warn(_UNCOMPILED, key="uncompiled")

    def _connect(self, sinks: Sequence[LogScalars], writers: Sequence[Any]) -> None:
        """Set where scalars go, and the TensorBoard writers that also get pictures and text."""
        from .report.board import Board  # brings in Pillow

        self._sinks, self._boards = list(sinks), []
        for writer in writers:
            with self._guard("write to TensorBoard"):
                self._boards.append(Board(writer))

    def _take_readings(self, lr: Tensor | float | None) -> Readings:
        readings = Readings(self._tally or Tally(), self._loss_sum, self._loss_count, lr)
        self._tally, self._loss_sum, self._loss_count = None, 0.0, 0
        if self._log_norms:
            from .reparam import spectral_norms

            with self._guard("measure spectral norms"):
                readings.norms = spectral_norms(self._model)
        return readings.to_host()

    def _introduce(self, tally: Tally) -> None:
        measured = len(tally.totals) - len(tally.misses)
        if measured and _is_first_rank() and self._first_time("found"):
            log.info("Watching %d attention layer%s.", measured, "" if measured == 1 else "s")
        for problem in tally.problems(self._model):
            self._warn(problem, key=problem[:80])

    def _announce(self, events: Sequence[Event]) -> None:
        self.events.extend(events)
        del self.events[:-_MAX_EVENTS]
        if _is_first_rank():
            for event in events:
                log.warning("%s: %s", event.kind, event.message)
        for board, event in product(self._boards, events):
            with self._guard("write to TensorBoard"):
                board.write_event(event)

    def _write(self, sample: Sample, *, eventful: bool) -> None:
        if not self._sinks and not self._boards:
            return
        values = scalars(sample, per_head=self._log_heads)
        for sink in self._sinks:
            with self._guard("log its scalars"):
                sink(dict(values), sample.step)
        for board in self._boards:
            with self._guard("write to TensorBoard"):
                board.write_map(sample, now=eventful)

    @contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        """A failure in the monitor must not end the run, nor pass unnoticed."""
        try:
            yield
        except Exception as error:
            message = f"stabilizer could not {action} ({type(error).__name__}: {error}). Training goes on."
            self._warn(message, key=f"{action} {type(error).__name__}")

    def _warn(self, message: str, *, key: str) -> None:
        if self._first_time(key):
            try:
                warnings.warn(message, stacklevel=2)
            except UserWarning:  # warnings are set to raise, which would end the run
                log.warning("%s", message)

    def _first_time(self, key: str) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new


def _is_first_rank() -> bool:
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0
