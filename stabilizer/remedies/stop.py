"""Stop: end the run at an alarm, and leave a checkpoint from before the onset.

Two checkpoints are kept from safe samples. The training loop writes them in its own format, so that it can
resume from them as from any other. An alarm offers the older, since an onset begins before it shows.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import fsspec  # a trainer's folder may be a URL
from torch.optim import Optimizer

from ..distributed import broadcast_first, is_first_rank, raise_on_all_ranks
from ..optimizers import innermost
from ..records import Event, Sample
from .lr_limit import scheduled_lr
from .remedy import Remedy
from .runs import State
from .snapshots import is_due, unique_name

SaveCheckpoint = Callable[[str], object]
"""Writes a file or folder at the path, on every rank. It may return a path inside, to resume from."""

_PARTIAL = ".partial"  # A checkpoint has this suffix until it is whole, so a kill leaves no broken one.
_CONFIRMING_SAMPLES = 3  # safe ones after a checkpoint, which show that it is from before any onset


class Stop(Remedy):
    """Without a ``folder`` it keeps no checkpoint."""

    name = "stop"

    def __init__(
        self,
        save: SaveCheckpoint,
        folder: str | None,
        optimizers: Sequence[Optimizer],
        say: Callable[[str], None],
    ) -> None:
        self._say = say
        self.saving: int | None = None  # the step of the checkpoint that is being written
        self._write, self._optimizers = save, list(map(innermost, optimizers))
        self._prefix = None if folder is None else os.path.join(folder, broadcast_first(unique_name()) or "")
        self._kept: dict[int, str] = {}  # by the step that follows it, oldest first
        self._own: dict[int, str] = {}  # a resumed run never removes what an earlier one left
        self._tried = False  # to keep a healthy state
        self._safe_samples = 0  # since the newest was written

    def start(self, step: int, *, is_good: bool) -> None:
        self._kept = self._existing()
        if is_good and not self._kept:
            self._save(step)

    def forget(self) -> None:
        self._tried = False
        self._remove(*self._kept)

    def after_sample(self, sample: Sample, alarm: Event | None, *, safe: bool) -> Event | None:
        if self.should_stop:  # and the loop has gone on
            return None
        if alarm is None:
            self._safe_samples += safe
            if safe and is_due(sample.step + 1, self._kept):
                self._save(sample.step + 1)
            return None
        self.should_stop = True
        advice = "Go on at a lower rate from a checkpoint of your own, saved before the trouble began."
        if self._prefix is not None and self._tried:
            advice = f"The checkpoints could not be written, or are gone. {advice}"
        if kept := self._existing():
            step, self.checkpoint_path = min(kept.items())
            self._own.pop(step, None)  # it is the user's now
            lower = f", with max_lr={sample.lr / 8:.2g} for example," if sample.lr else ""
            advice = (
                f"Go on at a lower rate{lower} from the checkpoint before step {step}, {self.checkpoint_path}"
            )
            # The newer one stays too if it is known to be good, or if the older would lose most of the run.
            if (newer := max(kept)) > step and (
                self._safe_samples >= _CONFIRMING_SAMPLES or newer > 2 * step
            ):
                self._own.pop(newer, None)
                advice = f"A later checkpoint, closer to the trouble, is {kept[newer]}. {advice}"
        return Event(alarm.step, "warning", alarm.layers, f"Step {alarm.step}: stopping. {advice}")

    def state_dict(self) -> State:
        state: State = {"checkpoints": dict(self._kept)}
        if self.saving is not None and (lr := scheduled_lr(self._optimizers)) is not None:
            state["lr"] = float(lr)
        return state

    def load_state_dict(self, state: State) -> None:
        self._kept = {int(step): path for step, path in state["checkpoints"].items()}  # JSON's keys are text
        self._tried = bool(self._kept)

    def close(self, *, ends_well: bool) -> None:
        if ends_well or self.should_stop:
            self._remove(*self._own)
        elif self._own and is_first_rank():
            paths = " and ".join(self._kept[step] for step in self._own)
            self._say(f"The run has not ended in a healthy state, so its good checkpoints are left: {paths}")
        self._own.clear()

    def _save(self, step: int) -> None:
        if self._prefix is None:
            return
        self._tried = True
        path = self._own[step] = f"{self._prefix}-step={step}.ckpt"
        # torch.distributed.checkpoint takes a mock step if an optimizer has no state. Adam would count it.
        unused = [optimizer for optimizer in self._optimizers if not getattr(optimizer, "state", True)]
        try:
            self.saving = step
            self._kept[step], self._safe_samples = self._write_whole(path), 0
        except Exception:
            self._remove(step)
            raise
        finally:
            self.saving = None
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
        """As the first rank sees it. Scratch disks get cleaned."""
        try:
            found = {s: path for s, path in self._kept.items() if is_first_rank() and _exists(path)}
        except Exception:  # the storage does not answer, so they may well be there
            found = self._kept
        return broadcast_first(found) or {}

    def _remove(self, *steps: int) -> None:
        for step in steps:  # first, so that the ranks agree even if a removal fails
            self._kept.pop(step, None)
        for path in [self._own.pop(step) for step in steps if step in self._own]:
            for file in _files_of(path) if is_first_rank() else ():
                fsspec.core.url_to_fs(path)[0].rm(file, recursive=True)


def _files_of(path: str) -> list[str]:
    """What lies at the path, or has been given a suffix after it."""
    storage, place = fsspec.core.url_to_fs(path)
    folder, name = os.path.split(place)
    storage.invalidate_cache(folder)
    files = storage.ls(folder, detail=False) if storage.isdir(folder) else []
    return [file for file in files if os.path.basename(file.rstrip("/")).startswith(name)]


def _exists(path: str) -> bool:
    storage, place = fsspec.core.url_to_fs(path)
    return bool(storage.exists(place))
