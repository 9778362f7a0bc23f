"""Stop: end the run at an alarm, and leave a checkpoint from before the onset.

Two checkpoints are kept from safe samples. The training loop writes them in its own format, so that it can
resume from them as from any other. An alarm offers the older, since an onset begins before it shows.
"""

import os
from concurrent.futures import Future

import fsspec  # a trainer's folder may be a URL

from ..distributed import barrier, broadcast_first, is_first_rank, raise_on_all_ranks
from ..optimizers import innermost
from ..records import DATA_CAUSES, SUGGESTED_LR_CUT, CollapseError, Event, Health, Sample
from . import plain_checkpoint
from .lr_limit import scheduled_lr
from .remedy import Remedy, RemedyContext, answer_to
from .snapshots import is_snapshot_due, unique_name
from .training_state import State

_PARTIAL = ".partial"  # A checkpoint has this suffix until it is whole, so a kill leaves no broken one.
_CONFIRMING_SAMPLES = 3  # safe ones after a checkpoint, which show that it is from before any onset


class Stop(Remedy):
    """Keeps checkpoints while the run is healthy, and ends it at an alarm. Without a folder it keeps none."""

    name = "stop"
    writes_checkpoints = True

    def __init__(self, context: RemedyContext) -> None:
        super().__init__(context)
        self.state_key = Stop.name  # a run may go on under "raise"
        save, folder, training = context.save_checkpoint, context.folder, context.training
        if save is not None and (folder is None or not callable(save)):
            raise ValueError(
                "save_checkpoint must be a function of a path, and needs snapshot_dir for that path."
            )
        if (
            save is None
            and folder is not None
            and (training.is_split or training.is_flat or training.unsupported_reason())
        ):
            raise ValueError(
                "Only your training stack can write a checkpoint of this run for snapshot_dir. Pass "
                "save_checkpoint=, a function that writes a sharded one, or leave snapshot_dir out."
            )
        self._write = save or self._write_plain_checkpoint
        self._optimizers = list(map(innermost, training.optimizers))
        self._prefix = None if folder is None else os.path.join(folder, broadcast_first(unique_name()) or "")
        self._kept: dict[int, str] = {}  # by the step that follows it, oldest first
        self._own: dict[int, str] = {}  # a resumed run never removes what an earlier one left
        self._saving: int | None = None  # the step of the checkpoint that is being written
        self._has_tried = False  # to keep a healthy state
        self._safe_samples = 0  # since the newest was written

    def start(self, step: int, *, is_good: bool) -> None:
        self._kept = self._existing()
        if is_good and not self._kept:
            self._save(step)

    def discard_start(self) -> None:
        self._has_tried = False
        self._remove(*self._kept)

    def on_sample(self, sample: Sample, health: Health) -> None:
        if health.is_safe and not health.has_lr_jumped and not self.should_stop:
            self._safe_samples += 1
            if is_snapshot_due(sample.step + 1, self._kept):
                self._save(sample.step + 1)

    def on_alarm(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event | None:
        if self.should_stop:  # and the loop has gone on
            return None
        self.should_stop = True
        lower = f", with max_lr={sample.lr / SUGGESTED_LR_CUT:.2g} for example," if sample.lr else ""
        is_data_fault = alarm.cause in DATA_CAUSES
        go_on = "Go on with skip_bad_steps=True" if is_data_fault else "Go on at a lower rate"
        if kept := self._existing():
            advice = self._hand_over(kept, go_on if is_data_fault else go_on + lower)
        else:
            advice = f"{go_on} from a checkpoint of your own, saved before the trouble began."
            if self._prefix is not None and self._has_tried:
                advice = f"The checkpoints could not be written, or are gone. {advice}"
        return answer_to(alarm, "warning", f"stopping. {advice}")

    def state_dict(self) -> State:
        state: State = {"checkpoints": dict(self._kept)}
        if self._saving is not None and (lr := scheduled_lr(self._optimizers)) is not None:
            state["lr"] = float(lr)
        return state

    def load_state_dict(self, state: State) -> None:
        self._kept = {int(step): path for step, path in state["checkpoints"].items()}  # JSON's keys are text
        self._has_tried = bool(self._kept)

    def close(self, *, ends_well: bool) -> None:
        if ends_well or self.should_stop:
            self._remove(*self._own)
        elif self._own and is_first_rank():
            paths = " and ".join(self._kept[step] for step in self._own)
            self.context.log(
                f"The run has not ended in a healthy state, so its good checkpoints are left: {paths}"
            )
        self._own.clear()

    def _hand_over(self, kept: dict[int, str], go_on: str) -> str:
        """Make the checkpoint to resume from the user's, so that it is not removed. Returns the advice."""
        step, self.checkpoint_path = min(kept.items())
        self._own.pop(step, None)
        advice = f"{go_on} from the checkpoint before step {step}, {self.checkpoint_path}"
        # The newer one stays too if it is known to be good, or if the older would lose most of the run.
        newer = max(kept)
        if newer > step and (self._safe_samples >= _CONFIRMING_SAMPLES or newer > 2 * step):
            self._own.pop(newer, None)
            return f"A later checkpoint, closer to the trouble, is {kept[newer]}. {advice}"
        return advice

    def _write_plain_checkpoint(self, path: str) -> None:
        """Write what ``AttentionMonitor.resume`` reads."""
        extras = {"step": self._saving, "monitor": self.context.monitor_state()}
        plain_checkpoint.save(self.context.training, path, extras)

    def _save(self, step: int) -> None:
        """Write a checkpoint in place of the older one."""
        if self._prefix is None:
            return
        self._has_tried = True
        path = self._own[step] = f"{self._prefix}-step={step}.ckpt"
        # torch.distributed.checkpoint takes a mock step if an optimizer has no state. Adam would count it.
        unused = [optimizer for optimizer in self._optimizers if not getattr(optimizer, "state", True)]
        try:
            self._saving = step
            self._kept[step], self._safe_samples = self._write_whole(path), 0
        except Exception:
            self._remove(step)
            raise
        finally:
            self._saving = None
            for optimizer in unused:
                optimizer.state.clear()
        self._remove(*sorted(self._kept)[:-2])

    def _write_whole(self, path: str) -> str:
        """Write under another name, and rename once every rank is done. Returns the path to resume from."""
        partial = path + _PARTIAL
        with raise_on_all_ranks():
            storage, folder = fsspec.core.url_to_fs(os.path.dirname(path))
            storage.makedirs(folder, exist_ok=True)
        with raise_on_all_ranks():
            written = self._write(partial)
            written = written.result() if isinstance(written, Future) else written
            written = os.fspath(written) if isinstance(written, str | os.PathLike) else partial
        if not os.path.abspath(written).startswith(os.path.abspath(partial)):
            self._prefix = None  # it may be rotating the user's own checkpoints out
            raise ValueError(
                f"save_checkpoint was given {partial} and wrote {written}, so it is not called again"
            )
        with raise_on_all_ranks():
            if is_first_rank():
                if not (files := _files_of(partial)):
                    raise FileNotFoundError(f"save_checkpoint was given {partial}, and wrote nothing there")
                for file in files:
                    storage.mv(file, "".join(file.rsplit(_PARTIAL, 1)), recursive=True)
        return written.replace(os.path.basename(partial), os.path.basename(path))

    def _existing(self) -> dict[int, str]:
        """Return the checkpoints that the first rank still finds. Scratch disks get cleaned."""
        try:
            found = {s: path for s, path in self._kept.items() if is_first_rank() and path_exists(path)}
        except Exception:  # the storage does not answer, so they may well be there
            found = self._kept
        return broadcast_first(found) or {}

    def _remove(self, *steps: int) -> None:
        for step in steps:  # first, so that the ranks agree even if a removal fails
            self._kept.pop(step, None)
        for path in [self._own.pop(step) for step in steps if step in self._own]:
            for file in _files_of(path) if is_first_rank() else ():
                fsspec.core.url_to_fs(path)[0].rm(file, recursive=True)


class Raise(Stop):
    """Stops as `Stop` does, and then makes the job fail."""

    name = "raise"

    def after_answer(self, alarm: Event, answer: Event) -> None:
        barrier()  # a launcher kills every rank once one fails, so wait until the first has reported
        raise CollapseError(f"{alarm.message}\n{answer.message}", alarm, self.checkpoint_path)


def _files_of(path: str) -> list[str]:
    """Return what lies at the path, or has been given a suffix after it."""
    storage, place = fsspec.core.url_to_fs(path)
    folder, name = os.path.split(place)
    storage.invalidate_cache(folder)
    files = storage.ls(folder, detail=False) if storage.isdir(folder) else []
    return [file for file in files if os.path.basename(file.rstrip("/")).startswith(name)]


def path_exists(path: str) -> bool:
    storage, place = fsspec.core.url_to_fs(path)
    return bool(storage.exists(place))
