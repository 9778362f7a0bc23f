"""The Lightning callback."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor

from ..monitor import AttentionMonitor, check_interval
from ..patterns import Patterns
from ..records import Event, Sample
from ..report.scalars import summary


# Each of the two packages accepts only subclasses of its own Callback.
class EntropyCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Logs the attention entropy of a training run, and says when it collapses.

    Args:
        every_n_steps: Optimizer steps between samples.
        on_collapse: What an alarm does: "warn".
        include, exclude: Globs on module names.
        log_heads: Also log each head's entropy.
        log_spectral_norms: Also log each linear layer's spectral norm.
    """

    def __init__(
        self,
        every_n_steps: int = 10,
        on_collapse: str = "warn",
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        log_heads: bool = False,
        log_spectral_norms: bool = False,
    ) -> None:
        check_interval(every_n_steps)
        if on_collapse != "warn":
            raise ValueError(f'on_collapse must be "warn", got {on_collapse!r}.')
        self._options: dict[str, Any] = {
            "every_n_steps": every_n_steps,
            "include": include,
            "exclude": exclude,
            "log_heads": log_heads,
            "log_spectral_norms": log_spectral_norms,
        }
        self._monitor: AttentionMonitor | None = None
        self._watching = ExitStack()
        self._step = 0
        self._losses: list[Tensor] = []

    @property
    def events(self) -> list[Event]:
        """The run's events so far, oldest first."""
        return [] if self._monitor is None else self._monitor.events

    @property
    def latest(self) -> Sample | None:
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        return None if self._monitor is None else self._monitor.latest

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._monitor = AttentionMonitor(pl_module, **self._options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._monitor is not None
        if trainer.is_global_zero:
            writers = [
                logger.experiment
                for logger in trainer.loggers
                if type(logger).__name__ == "TensorBoardLogger"
            ]
            self._monitor._connect([logger.log_metrics for logger in trainer.loggers], writers)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._monitor is not None
        self._watching.close()
        self._step = (
            trainer.global_step if pl_module.automatic_optimization else trainer.fit_loop.total_batch_idx
        )
        self._watching.enter_context(self._monitor.watch(self._step))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._monitor is not None
        self._watching.close()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach().mean() * trainer.accumulate_grad_batches)
        if pl_module.automatic_optimization and trainer.global_step == self._step:
            return
        loss = torch.stack(self._losses).mean() if self._losses else None
        self._losses = []
        self._monitor.update(self._step, loss=loss, optimizer=next(iter(trainer.optimizers), None))
        if self.latest is not None and self.latest.step == self._step:
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in summary(self.latest).items()})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._watching.close()
