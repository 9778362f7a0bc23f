"""The Lightning callback: Lightning's hooks, translated into calls of the monitor."""

import inspect
import math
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

from ..bad_steps import BoundBatch
from ..loggers.console import Warnings
from ..loggers.scalars import whole_model_scalars
from ..monitor.losses import finite_mean
from ..monitor.monitor import AttentionMonitor
from ..monitor.options import Folder, OnEvent, Options
from ..monitor.resuming import check_format, events_from, has_limit
from ..patterns import Patterns
from ..records import Event, Sample
from ..remedies.averages import Callbacks
from ..remedies.remedy import refuse_unreachable_weights
from .lightning_base import Callback
from .lightning_checkpoints import keeping_last_good, save_checkpoint, skip_next_checkpoint
from .wrapping import wrapped_method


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
        limit_updates: bool | float = False,
        skip_bad_steps: bool = False,
    ) -> None:
        self._options = Options(
            every_n_steps, on_collapse, on_event, snapshot_dir, max_lr, include, exclude, log_heads,
            log_spectral_norms, qk_clip, limit_updates, skip_bad_steps,
        )  # fmt: skip
        self.latest: Sample | None = None
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        self._monitor: AttentionMonitor | None = None  # while training
        self._state: dict[str, Any] = {}  # of the last run, once it has ended
        self._loaded: dict[str, Any] = {}  # from a checkpoint, for the next run
        self._warnings, self._watching, self._attached = Warnings(), ExitStack(), ExitStack()
        self._is_only_one = (every_n_steps, include, exclude) == (10, None, None)  # a guess, until `setup`
        self._step = 0
        self._losses: list[Tensor] = []
        # ddp_spawn trains copies of this object in other processes. The first leaves its state here.
        self._pid, self._spawned_state_file = (
            os.getpid(),
            Path(tempfile.gettempdir(), f"stabilizer-{uuid.uuid4().hex}"),
        )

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
        return type(self).__qualname__ + ("" if self._is_only_one else repr(watched))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._loaded = {}
            if self._options.remedy.edits_weights:
                refuse_unreachable_weights(self._options.on_collapse, _unsupported_reason(trainer.strategy))
        self._is_only_one = sum(type(callback) is type(self) for callback in trainer.callbacks) < 2

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Correct the state's key, which the parent of ddp_spawn may have got wrong without a ``setup``."""
        stored, key = checkpoint.get("callbacks", {}), self.state_key
        self.setup(trainer, pl_module, "save")
        if key in stored:
            stored[self.state_key] = stored.pop(key)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Find a lowered learning rate under another key, as when the callbacks' options have changed."""
        stored, claimed = checkpoint.get("callbacks", {}), {one.state_key for one in trainer.callbacks}
        unclaimed = [
            stored[key] for key in stored.keys() - claimed if key.startswith(type(self).__qualname__)
        ]
        if self.state_key not in stored and (state := next(filter(has_limit, unclaimed), None)):
            self.load_state_dict(state)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded or (self._state if trainer.global_step else {})
        self._loaded, self._losses, self.latest = {}, [], None
        self._monitor = AttentionMonitor(
            trainer.strategy.model if "FSDPStrategy" in _class_names(trainer.strategy) else pl_module,
            optimizer=trainer.optimizers,
            scaler=trainer.precision_plugin,
            weight_average=Callbacks(trainer.callbacks),
            writer=trainer.loggers if trainer.is_global_zero else None,
            save_checkpoint=partial(save_checkpoint, trainer),
            total_steps=_total_steps(trainer, pl_module) if self._options.remedy.edits_weights else None,
            **self._options.arguments(lambda: trainer.log_dir or trainer.default_root_dir),
        )
        if state:
            self._monitor.load_state_dict(state)
        self._monitor.start(_step(trainer, pl_module))
        self._attached.enter_context(keeping_last_good(trainer, self._monitor, self._warnings))
        _publish_metrics(trainer, state.get("summary", {}))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._monitor is not None
        self._watching.close()  # a module can skip a batch, and its end with it
        self._step = _step(trainer, pl_module)
        self._watching.enter_context(
            self._monitor.watch(self._step, batch=_bound_batch(trainer, pl_module, batch, batch_idx))
        )

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._monitor is not None
        self._watching.close()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning has divided it by the number of accumulated batches.
            self._losses.append(finite_mean(loss) * trainer.accumulate_grad_batches)
        if pl_module.automatic_optimization and trainer.global_step == self._step:
            return  # still accumulating
        loss, self._losses = finite_mean(torch.stack(self._losses)) if self._losses else None, []
        try:
            self._monitor.update(self._step, loss=loss, is_last=_is_last_step(trainer))
        finally:
            self._stop_if_asked(trainer)
        if self._monitor.latest is not self.latest:
            self.latest = self._monitor.latest
            _publish_metrics(trainer, self._summary())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._watching.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is not None:
            try:
                self._monitor.check_last_step()
            finally:
                self._stop_if_asked(trainer)
        self._finish(trainer, failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, failed=True)

    def state_dict(self) -> dict[str, Any]:
        if self._monitor is not None:
            own = {"summary": self._summary(), "checkpoint_path": self._monitor.checkpoint_path}
            return self._monitor.state_dict() | own
        with self._warnings.guard("fetch its state from the process that trained"):
            if self._spawned_state_file.exists():
                self._state = torch.load(self._spawned_state_file, weights_only=True)
                self._spawned_state_file.unlink()
        return self._state or self._loaded

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(state_dict)
        self._loaded = state_dict

    def _stop_if_asked(self, trainer: Any) -> None:
        """End training at once if the monitor wants that, with no checkpoint of ruined weights."""
        if self._monitor is None or not self._monitor.should_stop:
            return
        trainer.should_stop = True
        for loop, least in ((trainer.fit_loop, "min_epochs"), (trainer.fit_loop.epoch_loop, "min_steps")):
            self._attached.callback(setattr, loop, least, getattr(loop, least))
            setattr(loop, least, None)
        if not self._monitor.healthy:
            skip_next_checkpoint(trainer)

    def _summary(self) -> dict[str, float]:
        return whole_model_scalars(self._monitor.latest) if self._monitor and self._monitor.latest else {}

    def _finish(self, trainer: Any, *, failed: bool) -> None:
        self._watching.close()
        if self._monitor is None:
            return
        self._attached.close()
        with self._warnings.guard("keep its state"):
            self._state = self.state_dict()
            parent = multiprocessing.parent_process()
            if trainer.is_global_zero and parent is not None and parent.pid == self._pid:
                self._spawned_state_file.touch(0o600)
                torch.save(self._state, self._spawned_state_file)
        self._monitor.close(failed=failed)
        self.latest, self._monitor = self._monitor.latest, None


def _bound_batch(trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> BoundBatch | None:
    """Pair a batch with a way to run it again, unless ``training_step`` takes its own batches or steps."""
    names = _parameter_names(pl_module.training_step)
    if "dataloader_iter" in names:
        return None
    number = (batch_idx,) if len(names) > 1 or "*" in names else ()
    can_replay = pl_module.automatic_optimization
    return BoundBatch(
        batch, partial(_training_loss, trainer.strategy, pl_module, number) if can_replay else None
    )


def _parameter_names(function: Any) -> tuple[str, ...]:
    """Return those that take a positional argument, with "*" for one that takes any number."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(
        "*" if one.kind is one.VAR_POSITIONAL else one.name
        for one in parameters
        if one.kind < one.KEYWORD_ONLY
    )


def _training_loss(strategy: Any, pl_module: Any, number: tuple[int, ...], batch: Any) -> Any:
    """Run ``training_step`` as Lightning does, but log nothing."""
    with ExitStack() as muted:
        for name in ("log", "log_dict"):
            muted.enter_context(wrapped_method(pl_module, name, lambda *_, **__: None))
        return strategy.training_step(batch, *number)


def _step(trainer: Any, pl_module: Any) -> int:
    """Return the step at which ``self.log`` records this batch. ``global_step`` counts each optimizer."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.total.completed
    return int(trainer.global_step if pl_module.automatic_optimization else batches)


def _total_steps(trainer: Any, pl_module: Any) -> int | None:
    """Return the `_step` at which training ends, if that is known."""
    total = trainer.estimated_stepping_batches
    if not pl_module.automatic_optimization and trainer.max_steps > 0:
        total = min(total, trainer.max_steps // max(len(trainer.optimizers), 1))
    return int(total) if 0 < total < math.inf else None


def _is_last_step(trainer: Any) -> bool:
    """Return whether training ends with this step, as far as is known. Early stopping decides later."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and trainer.is_last_batch))


def _publish_metrics(trainer: Any, values: dict[str, float]) -> None:
    """Offer values to EarlyStopping and ModelCheckpoint. ``self.log`` would repeat them in the loggers."""
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in values.items()})


def _unsupported_reason(strategy: Any) -> str | None:
    """Return why no remedy can edit the weights under this strategy, or None."""
    kinds = _class_names(strategy)
    known = kinds & {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
    if known and not kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
        return None
    return f"the Trainer has {type(strategy).__name__}, and not DDP, FSDP or ModelParallelStrategy"


def _class_names(strategy: Any) -> set[str]:
    """Name a strategy's classes, which is the same for both of Lightning's packages."""
    return {cls.__name__ for cls in type(strategy).__mro__}
