"""The Lightning callback."""

import multiprocessing
import os
import tempfile
import uuid
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..monitor import AttentionMonitor, check_format, check_interval, current_lr, events_from
from ..patterns import Patterns
from ..records import Event, Sample
from ..report.scalars import summary
from .lightning_actions import ACTIONS, Warn
from .lightning_base import Callback


class EntropyCallback(Callback):
    """Logs the attention entropy of a training run, and says when it collapses.

    Args:
        every_n_steps: Optimizer steps between samples.
        on_collapse: What an alarm does. "warn" only reports it. "stop" ends the run and leaves a
            checkpoint from before the onset. "rescue" rolls back and goes on at a lower rate.
        include, exclude: Globs on module names.
        log_heads: Also log each head's entropy.
        log_spectral_norms: Also log each linear layer's spectral norm.
        snapshot_dir: Where "rescue" keeps its snapshots (default: host memory), and "stop" its
            checkpoints (default: the trainer's log folder).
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
        snapshot_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_interval(every_n_steps)
        if on_collapse not in ACTIONS:
            raise ValueError(f'on_collapse must be "warn", "stop" or "rescue", got {on_collapse!r}.')
        self._options: dict[str, Any] = {
            "every_n_steps": every_n_steps,
            "include": include,
            "exclude": exclude,
            "log_heads": log_heads,
            "log_spectral_norms": log_spectral_norms,
        }
        self._action_type = ACTIONS[on_collapse]
        self._folder = None if snapshot_dir is None else os.fspath(snapshot_dir)
        self._state: dict[str, Any] = {}  # of the last run, once it has ended
        self._loaded: dict[str, Any] = {}  # from a checkpoint, for the next run
        self._monitor: AttentionMonitor | None = None
        self._action: Warn | None = None
        self._watching = ExitStack()
        self._step = 0
        self._lr: Tensor | float | None = None
        self._losses: list[Tensor] = []
        # ddp_spawn trains copies of this object in other processes. The first leaves its state here.
        self._pid, self._mailbox = os.getpid(), Path(tempfile.gettempdir(), f"stabilizer-{uuid.uuid4().hex}")

    @property
    def events(self) -> list[Event]:
        """The run's events so far, oldest first."""
        return self._monitor.events if self._monitor is not None else events_from(self.state_dict())

    @property
    def latest(self) -> Sample | None:
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        return None if self._monitor is None else self._monitor.latest

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after ``on_collapse="stop"`` has stopped a run."""
        return self._action.checkpoint_path if self._action else self.state_dict().get("checkpoint_path")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._action_type.check(trainer)
            self._loaded = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded or (self._state if trainer.global_step else {})
        self._loaded, self._losses = {}, []
        monitor = self._monitor = AttentionMonitor(pl_module, **self._options)
        if state:
            monitor.load_state_dict(state)
        if trainer.is_global_zero:
            boards = [logger for logger in trainer.loggers if _is_tensorboard(logger)]
            monitor._connect([lg.log_metrics for lg in trainer.loggers], [lg.experiment for lg in boards])
        if state.get("rescue", {}).get("count") and self._action_type.name != "rescue":
            warnings.warn(
                'This run was rescued, and without on_collapse="rescue" it returns to the learning rate '
                "at which it failed.",
                stacklevel=2,
            )
        self._action = self._action_type(trainer, monitor, self._folder)
        self._action.start(state.get(self._action.name, {}), _step(trainer, pl_module))
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in state.get("summary", {}).items()})

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._monitor is not None and self._action is not None
        self._watching.close()  # a module can skip a batch, and its end with it
        self._step = _step(trainer, pl_module)
        factor = self._action.lr_factor(self._step)
        if self._monitor._samples(self._step):
            lr = current_lr(trainer.optimizers)  # now: the scheduler moves on before the batch ends
            self._lr = None if lr is None else lr * factor
            self._watching.enter_context(self._monitor.watch(self._step))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._monitor is not None and self._action is not None
        self._watching.close()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning has divided it by the number of accumulated batches.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if pl_module.automatic_optimization and trainer.global_step == self._step:
            return  # still accumulating
        losses, self._losses = self._losses, []
        sampled = self._monitor._samples(self._step)
        events = self._monitor.update(
            self._step, loss=torch.stack(losses).mean() if losses else None, lr=self._lr
        )
        if sampled:
            # For EarlyStopping and ModelCheckpoint. self.log would repeat stale values in the loggers.
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in self._summary().items()})
            self._action.react(self._step, events)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._watching.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(failed=False)
        parent = multiprocessing.parent_process()
        if trainer.is_global_zero and parent is not None and parent.pid == self._pid:
            with open(os.open(self._mailbox, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                torch.save(self._state, file)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(failed=True)

    def state_dict(self) -> dict[str, Any]:
        if self._monitor is not None and self._action is not None:
            return self._monitor.state_dict() | {
                "summary": self._summary(),
                "checkpoint_path": self._action.checkpoint_path,
                self._action.name: self._action.state_dict(),
            }
        if self._mailbox.exists():
            self._state = torch.load(self._mailbox, weights_only=True)
            self._mailbox.unlink()
        return self._state or self._loaded

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(state_dict)
        self._loaded = state_dict

    def _summary(self) -> dict[str, float]:
        return {} if self.latest is None else summary(self.latest)

    def _finish(self, *, failed: bool) -> None:
        self._watching.close()
        if self._monitor is not None and self._action is not None:
            with self._monitor._guard("keep its state"):
                self._state = self.state_dict()
            with self._monitor._guard("remove its snapshots"):
                self._action.close(failed=failed)
            self._action = None
            self._monitor._connect([], [])


def _step(trainer: Any, pl_module: Any) -> int:
    """The step at which ``self.log`` records this batch. ``global_step`` counts each manual optimizer."""
    return int(trainer.global_step if pl_module.automatic_optimization else trainer.fit_loop.total_batch_idx)


def _is_tensorboard(logger: Any) -> bool:
    return any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)
