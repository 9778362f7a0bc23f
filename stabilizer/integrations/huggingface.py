"""The callback for the Hugging Face ``Trainer``."""

import inspect
import threading
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback

from ..monitor import AttentionMonitor, check_interval, current_lr
from ..patterns import Patterns
from ..records import Event, Sample

_STATE_KEY = "stabilizer"


class EntropyTrainerCallback(TrainerCallback):
    """Logs attention entropy to TensorBoard under ``<output_dir>/runs``, and says when it collapses.

    The Trainer reveals its loss only when it logs, so set ``logging_steps`` to ``every_n_steps`` or less.
    The arguments are those of ``AttentionMonitor``.
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 10,
        include: Patterns = None,
        exclude: Patterns = None,
        log_heads: bool = False,
        log_spectral_norms: bool = False,
    ) -> None:
        check_interval(every_n_steps)
        self._options: dict[str, Any] = {
            "every_n_steps": every_n_steps,
            "include": include,
            "exclude": exclude,
            "log_heads": log_heads,
            "log_spectral_norms": log_spectral_norms,
        }
        self._monitor: AttentionMonitor | None = None
        self._writer: SummaryWriter | None = None
        self._watching = ExitStack()
        self._loss: float | None = None
        self._lr: Tensor | float | None = None

    @property
    def events(self) -> list[Event]:
        """The run's events so far, oldest first."""
        return [] if self._monitor is None else self._monitor.events

    @property
    def latest(self) -> Sample | None:
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        return None if self._monitor is None else self._monitor.latest

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        if state.is_world_process_zero:
            self._writer = SummaryWriter(
                Path(args.output_dir, "runs", time.strftime("stabilizer-%Y%m%d-%H%M%S"))
            )
        self._monitor, self._loss = (
            AttentionMonitor(kwargs["model"], writer=self._writer, **self._options),
            None,
        )
        if state.global_step and _STATE_KEY in state.stateful_callbacks:
            self._monitor.load_state_dict(state.stateful_callbacks[_STATE_KEY])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._monitor is not None
        self._watching.close()
        step = state.global_step + 1  # as the Trainer numbers it in its own logs
        if self._monitor._samples(step):
            self._lr = current_lr([kwargs["optimizer"]])
            trainer_thread = threading.get_ident()

            # Callbacks are not told of an exception, so the next module call finds out and detaches.
            def leave_if_abandoned(*_: Any) -> None:
                if threading.get_ident() == trainer_thread and not _training():
                    self._close()

            self._watching.enter_context(
                nn.modules.module.register_module_forward_pre_hook(leave_if_abandoned)
            )
            self._watching.enter_context(self._monitor.watch(step))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._monitor is not None
        self._watching.close()
        loss, self._loss = self._loss, None
        sampled = self._monitor._samples(state.global_step)
        self._monitor.update(state.global_step, loss=loss, lr=self._lr)
        if sampled:
            state.stateful_callbacks[_STATE_KEY] = self._monitor.state_dict()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self._loss = float(kwargs["logs"]["loss"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()

    def _close(self) -> None:
        self._watching.close()
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def _training() -> bool:
    code = inspect.unwrap(Trainer.train).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))
