"""The callback for the Hugging Face ``Trainer``: its hooks, translated into calls of the monitor.

A callback is shown neither the loss nor the Trainer, and can neither log nor save. So this one finds its
Trainer on the call stack when training begins, and wraps its step, log and saving until training ends.
"""

import inspect
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from ..bad_steps import BoundBatch
from ..loggers.console import Warnings
from ..loggers.scalars import MAX_LOGIT, event_marks, is_by_layer, scalars
from ..monitor import AttentionMonitor
from ..monitor.losses import finite_mean
from ..monitor.options import Folder, OnEvent, Options
from ..patterns import Patterns
from ..records import Event, Sample
from ..remedies.averages import Callbacks
from .last_good import LastGoodCheckpoint
from .wrapping import wrapped_method

# Every checkpoint holds the whole log_history, so only this many of our entries keep their layers' values.
_MAX_DETAILED_ENTRIES = 100
_STOP_FOLDER = "_stabilizer"  # The Trainer uploads no folder whose name begins with an underscore.


class EntropyTrainerCallback(TrainerCallback):
    """Logs a run's attention entropy, says when it collapses, and acts on that.

    It logs to ``log_history``, to ``report_to``, and to TensorBoard under ``<output_dir>/runs``. The
    arguments are those of ``AttentionMonitor``. "stop" and "raise" write ordinary Trainer checkpoints, by
    default under ``output_dir``.
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 10,
        on_collapse: str = "warn",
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
        self._monitor: AttentionMonitor | None = None
        self._attached, self._warnings = ExitStack(), Warnings()
        self._training = False

    @property
    def events(self) -> list[Event]:
        """The run's events so far, oldest first."""
        return [] if self._monitor is None else self._monitor.events

    @property
    def latest(self) -> Sample | None:
        """The newest sample: ``step``, ``layers``, ``loss`` and ``lr``."""
        return None if self._monitor is None else self._monitor.latest

    @property
    def checkpoint_path(self) -> str | None:
        """The checkpoint from before the onset, after "stop" or "raise" has stopped a run."""
        return None if self._monitor is None else self._monitor.checkpoint_path

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(failed=True)  # callbacks are not told of an exception
        self._trainer, resumed = _find_trainer(state)
        place = [c for c in self._trainer.callback_handler.callbacks if isinstance(c, EntropyTrainerCallback)]
        self._key = "stabilizer" + (f"-{place.index(self) + 1}" if place[0] is not self else "")
        self._losses: list[Tensor] = []
        self._detailed = deque(
            [entry for entry in state.log_history if MAX_LOGIT in entry][-_MAX_DETAILED_ENTRIES:]
        )
        self._monitor = AttentionMonitor(
            kwargs["model"],
            optimizer=kwargs["optimizer"],
            scaler=self._trainer.accelerator.scaler,
            weight_average=Callbacks(self._trainer.callback_handler.callbacks),
            writer=self._open_tensorboard(args.output_dir) if state.is_world_process_zero else None,
            save_checkpoint=self._save_checkpoint,
            total_steps=state.max_steps if state.max_steps > 0 else None,
            **self._options.arguments(lambda: os.path.join(args.output_dir, _STOP_FOLDER)),
        )
        self._training = True
        if saved := self._saved_state(state, resumed):
            self._monitor.load_state_dict(saved)
        self._monitor.start(state.global_step + 1)
        self._wrap_training_step(self._monitor, state)
        self._keep_last_good(self._monitor, resumed)
        self._log_applied_lr(self._monitor)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer has scaled the batches' losses so that they add up to the step's.
        losses, self._losses = self._losses, []
        loss = finite_mean(torch.stack(losses)) * len(losses) if losses else None
        with self._logging(args, state, control, **kwargs) as monitor:
            monitor.update(state.global_step, loss=loss, is_last=control.should_training_stop)
        self._stop_if_asked(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_asked(control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Add the whole state to the checkpoint. The Trainer's own JSON cannot hold a rescue's snapshot."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        with self._warnings.guard("add its state to the checkpoint"):
            if self._monitor is not None and args.should_save and folder.is_dir():
                torch.save(self._monitor.state_dict(), folder / f"{self._key}.pt")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            with self._logging(args, state, control, **kwargs) as monitor:
                monitor.check_last_step()
        finally:
            self._finish(failed=False)

    def _stop_if_asked(self, control: Any) -> None:
        if self._monitor is not None and self._monitor.should_stop:
            # One more checkpoint, which an evaluation can bring too, is what a restarted job would resume.
            # So there is one only if a rescue has gone back to good weights before it gave up.
            control.should_training_stop, control.should_evaluate = True, False
            control.should_save &= self._monitor.healthy

    @contextmanager
    def _logging(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Iterator[AttentionMonitor]:
        """Log the sample and the events that come of a call of the monitor, also if it raises."""
        assert self._monitor is not None
        before, known = self.latest, {id(event): event for event in self.events}
        try:
            yield self._monitor
        except BaseException:
            self._finish(failed=True)
            raise
        finally:
            sample = None if self.latest is before else self.latest
            events = [event for event in self.events if id(event) not in known]
            if sample or events:
                state.stateful_callbacks[self._key] = self._monitor.state_dict(snapshot=False)
                self._log(sample, events, args, state, control, **kwargs)

    def _wrap_training_step(self, monitor: AttentionMonitor, state: Any) -> None:
        def training_step(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            if self._trainer.state is not state:  # a later run, without this callback
                self._finish(failed=True)
                return original(*args, **kwargs)
            try:
                given = dict(zip(("model", "inputs", "num_items_in_batch"), args, strict=False)) | kwargs
                counts_items = given.get("num_items_in_batch") is not None
                loss_fn = partial(_batch_loss, self._trainer, given.get("model"), counts_items)
                batch = BoundBatch(given.get("inputs"), loss_fn)
                with monitor.watch(state.global_step + 1, batch=batch):  # as the Trainer numbers its steps
                    loss = original(*args, **kwargs)
            except BaseException:
                self._finish(failed=True)
                raise
            self._losses.append(finite_mean(loss))
            return loss

        self._attached.enter_context(wrapped_method(self._trainer, "training_step", training_step))

    def _log_applied_lr(self, monitor: AttentionMonitor) -> None:
        """Have the Trainer print and log the learning rate that was applied, and not the scheduled one."""

        def log(original: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            with self._warnings.guard("correct the logged learning rate"):
                if "learning_rate" in logs:
                    logs["learning_rate"] = monitor.applied_lr(logs["learning_rate"])
            original(logs, *args, **kwargs)

        self._attached.enter_context(wrapped_method(self._trainer, "log", log))

    def _keep_last_good(self, monitor: AttentionMonitor, resumed: str | None) -> None:
        """Keep ``save_total_limit`` from removing the last good checkpoint for those of a ruined run."""
        trainer, last_good = self._trainer, LastGoodCheckpoint()

        def on_disk(act: Callable[..., None], *arguments: Any) -> None:
            if trainer.args.should_save and trainer.args.save_total_limit:
                with self._warnings.guard("keep the last good checkpoint"):
                    act(*arguments)

        def save(original: Callable[..., None], model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
            step, is_good = trainer.state.global_step, last_good.is_good(monitor)
            path = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{step}")
            if not is_good:
                on_disk(last_good.before_bad_save, path)
            original(model, trial, *args, **kwargs)
            if is_good:
                on_disk(last_good.after_good_save, path, step)

        if resumed and last_good.is_good(monitor):
            on_disk(last_good.after_good_save, resumed, trainer.state.global_step)
        self._attached.callback(on_disk, last_good.close)
        self._attached.enter_context(wrapped_method(trainer, "_save_checkpoint", save))

    def _open_tensorboard(self, output_dir: str) -> SummaryWriter | None:
        with self._warnings.guard("write to TensorBoard"):
            folder = os.path.join(output_dir, "runs", time.strftime("stabilizer-%Y%m%d-%H%M%S"))
            return self._attached.enter_context(SummaryWriter(folder))
        return None

    def _log(
        self, sample: Sample | None, events: list[Event], args: Any, state: Any, control: Any, **kwargs: Any
    ) -> None:
        """Log without ``Trainer.log``, which would print every value and cancel the step's own entry."""
        values = {} if sample is None else scalars(sample, per_head=self._options.log_heads)
        logs = values | event_marks(events) | {"epoch": state.epoch}
        said = {"stabilizer/message": " ".join(event.message for event in events)} if events else {}
        state.log_history.append(entry := {**logs, **said, "step": state.global_step})
        self._detailed.append(entry)
        if len(self._detailed) > _MAX_DETAILED_ENTRIES:
            oldest = self._detailed.popleft()
            for tag in list(filter(is_by_layer, oldest)):
                del oldest[tag]
        for callback in self._trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                with self._warnings.guard(f"log its scalars to {type(callback).__name__}"):
                    callback.on_log(args, state, control, logs=dict(logs), **kwargs)

    def _saved_state(self, state: Any, resumed: str | None) -> dict[str, Any] | None:
        with self._warnings.guard("read its snapshot from the checkpoint"):
            if resumed and (path := Path(resumed, f"{self._key}.pt")).exists():
                return dict(torch.load(path, "cpu", weights_only=True))
        saved: dict[str, Any] | None = state.stateful_callbacks.get(self._key)
        return saved

    def _save_checkpoint(self, path: str) -> str:
        """Write a Trainer checkpoint apart from the user's, so that it replaces none and is not uploaded."""
        assert self._monitor is not None
        trainer, args = self._trainer, self._trainer.args
        trainer.state.stateful_callbacks[self._key] = self._monitor.state_dict()
        settings = args.output_dir, args.push_to_hub, args.save_strategy
        args.output_dir, args.push_to_hub, args.save_strategy = path, False, type(args.save_strategy)("no")
        try:
            type(trainer)._save_checkpoint(trainer, trainer.model_wrapped, None)  # past `_keep_last_good`
        finally:
            args.output_dir, args.push_to_hub, args.save_strategy = settings
        return os.path.join(path, f"checkpoint-{trainer.state.global_step}")

    def _finish(self, *, failed: bool) -> None:
        if self._monitor is not None and self._training:
            self._monitor.close(failed=failed)
        self._training = False
        with self._warnings.guard("write to TensorBoard"):
            self._attached.close()


def _batch_loss(trainer: Any, model: Any, counts_items: bool, inputs: Any) -> Any:
    """Run the forward pass of ``Trainer.training_step``, for the batch's mean loss."""
    items = None
    if counts_items:  # those of this batch alone, on every rank whose loss the Trainer would then average
        ranks = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
        items = ranks * inputs["labels"].ne(-100).sum()
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, inputs, num_items_in_batch=items)


def _find_trainer(state: Any) -> tuple[Any, str | None]:
    """Return the Trainer that is calling, and the checkpoint that it resumes from."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        trainer = frame.f_locals.get("self")
        if isinstance(trainer, Trainer) and trainer.state is state:
            return trainer, frame.f_locals.get("resume_from_checkpoint")
    raise RuntimeError("EntropyTrainerCallback works inside Trainer.train. Elsewhere, use AttentionMonitor.")
