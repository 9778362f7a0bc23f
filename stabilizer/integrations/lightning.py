"""The Lightning callback: Lightning's hooks, translated into calls of the monitor."""

import multiprocessing
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..monitor.monitor import AttentionMonitor
from ..monitor.options import Folder, OnEvent, Options
from ..monitor.resuming import check_format, events_from
from ..patterns import Patterns
from ..records import Event, Sample
from ..remedies.comeback import refuse
from ..report.console import Warnings
from ..report.scalars import summary
from .lightning_base import Callback


class EntropyCallback(Callback):
    """Logs a run's attention entropy to the trainer's loggers, says when it collapses, and acts on that.

    The arguments are those of ``AttentionMonitor``. Steps are optimizer steps. "stop" and "raise" write
    ordinary Lightning checkpoints, by default to the trainer's log folder.
    """

    def __init__(
        self,
        every_n_steps: int = 10,
        on_collapse: str = "warn",
        *,
        on_event: OnEvent = None,
        snapshot_dir: Folder = None,
        max_lr: float | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        log_heads: bool = False,
        log_spectral_norms: bool = False,
        qk_clip: float | None = None,
    ) -> None:
        self._options = Options(
            every_n_steps, on_collapse, on_event, snapshot_dir, max_lr, include, exclude, log_heads,
            log_spectral_norms, qk_clip,
        )  # fmt: skip
        self.latest: Sample | None = None
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        self._monitor: AttentionMonitor | None = None  # while training
        self._state: dict[str, Any] = {}  # of the last run, once it has ended
        self._loaded: dict[str, Any] = {}  # from a checkpoint, for the next run
        self._warnings, self._watching = Warnings(), ExitStack()
        self._alone = (every_n_steps, include, exclude) == (10, None, None)  # a guess, until `setup`
        self._step = 0
        self._losses: list[Tensor] = []
        # ddp_spawn trains copies of this object in other processes. The first leaves its state here.
        self._pid, self._mailbox = os.getpid(), Path(tempfile.gettempdir(), f"stabilizer-{uuid.uuid4().hex}")

    @property
    def events(self) -> list[Event]:
        """The run's events so far, oldest first."""
        return self._monitor.events if self._monitor else events_from(self.state_dict())

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after "stop" or "raise" has stopped a run."""
        return self._monitor.checkpoint_path if self._monitor else self.state_dict().get("checkpoint_path")

    @property
    def state_key(self) -> str:
        """Several callbacks need a key each. A lone one finds its state whatever its options were."""
        options = self._options
        watched = [options.every_n_steps, options.include, options.exclude]
        return type(self).__qualname__ + ("" if self._alone else repr(watched))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._loaded = {}
            if self._options.on_collapse in ("rescue", "repair"):
                refuse(self._options.on_collapse, _obstacle(trainer.strategy))
            if self._options.on_collapse == "stop" and (trainer.min_steps or trainer.min_epochs):
                self._warnings.warn(
                    'Lightning ignores on_collapse="stop" until min_steps and min_epochs are reached. '
                    "Remove them from the Trainer to stop at the alarm."
                )
        self._alone = sum(type(callback) is type(self) for callback in trainer.callbacks) < 2

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The parent of ddp_spawn has had no ``setup``, and so may have used the wrong key."""
        stored, key = checkpoint.get("callbacks", {}), self.state_key
        self.setup(trainer, pl_module, "save")
        if key in stored:
            stored[self.state_key] = stored.pop(key)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded or (self._state if trainer.global_step else {})
        self._loaded, self._losses, self.latest = {}, [], None
        self._monitor = AttentionMonitor(
            pl_module,
            optimizer=trainer.optimizers,
            scaler=trainer.precision_plugin,
            writer=trainer.loggers if trainer.is_global_zero else None,
            save_checkpoint=partial(_save_checkpoint, trainer),
            **self._options.arguments(lambda: trainer.log_dir or trainer.default_root_dir),
        )
        if state:
            self._monitor.load_state_dict(state)
        self._monitor.start(_step(trainer, pl_module))
        _show(trainer, state.get("summary", {}))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._monitor is not None
        self._watching.close()  # a module can skip a batch, and its end with it
        self._step = _step(trainer, pl_module)
        self._watching.enter_context(self._monitor.watch(self._step))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._monitor is not None
        self._watching.close()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning has divided it by the number of accumulated batches.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if pl_module.automatic_optimization and trainer.global_step == self._step:
            return  # still accumulating
        losses, self._losses = self._losses, []
        self._monitor.update(self._step, loss=torch.stack(losses).mean() if losses else None)
        trainer.should_stop |= self._monitor.should_stop
        if self._monitor.latest is not self.latest:
            self.latest = self._monitor.latest
            _show(trainer, self._summary())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._watching.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer, failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, failed=True)

    def state_dict(self) -> dict[str, Any]:
        if self._monitor is not None:
            own = {"summary": self._summary(), "checkpoint_path": self._monitor.checkpoint_path}
            return self._monitor.state_dict() | own
        with self._warnings.guard("fetch its state from the process that trained"):
            if self._mailbox.exists():
                self._state = torch.load(self._mailbox, weights_only=True)
                self._mailbox.unlink()
        return self._state or self._loaded

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(state_dict)
        self._loaded = state_dict

    def _summary(self) -> dict[str, float]:
        return summary(self._monitor.latest) if self._monitor and self._monitor.latest else {}

    def _finish(self, trainer: Any, *, failed: bool) -> None:
        self._watching.close()
        if self._monitor is None:
            return
        with self._warnings.guard("keep its state"):
            self._state = self.state_dict()
            parent = multiprocessing.parent_process()
            if trainer.is_global_zero and parent is not None and parent.pid == self._pid:
                self._mailbox.touch(0o600)
                torch.save(self._state, self._mailbox)
        self._monitor.close(failed=failed)
        self.latest, self._monitor = self._monitor.latest, None


def _step(trainer: Any, pl_module: Any) -> int:
    """The step at which ``self.log`` records this batch. ``global_step`` counts each manual optimizer."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.total.completed
    return int(trainer.global_step if pl_module.automatic_optimization else batches)


def _show(trainer: Any, values: dict[str, float]) -> None:
    """For EarlyStopping and ModelCheckpoint. ``self.log`` would repeat stale values in the loggers."""
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in values.items()})


def _save_checkpoint(trainer: Any, path: str) -> None:
    try:
        trainer.save_checkpoint(path)
    except Exception:
        trainer.strategy.barrier()  # the ranks that did not fail wait at the one that ends save_checkpoint
        raise


def _obstacle(strategy: Any) -> str | None:
    kinds = {cls.__name__ for cls in type(strategy).__mro__}
    known = kinds & {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
    if known and not kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
        return None
    return f"the Trainer has {type(strategy).__name__}, and not DDPStrategy or ModelParallelStrategy"
