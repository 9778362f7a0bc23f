"""The options that the monitor and both callbacks share. ``AttentionMonitor`` says what they mean."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..patterns import Patterns
from ..records import Event
from ..remedies import Remedy, remedy_named

OnEvent = Callable[[Event], object] | None
Folder = str | os.PathLike[str] | None


class _TrainersFolder(os.PathLike[str]):
    """A folder that a callback has chosen in the user's place."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __fspath__(self) -> str:
        return self._path


@dataclass(frozen=True)
class Options:
    """The options, checked when they are given and not in the middle of a run."""

    every_n_steps: int
    on_collapse: str
    on_event: OnEvent
    snapshot_dir: Folder
    max_lr: float | None
    include: Patterns
    exclude: Patterns
    log_heads: bool
    log_spectral_norms: bool
    qk_clip: float | None = None
    limit_updates: bool | float = False
    skip_bad_steps: bool = False

    def __post_init__(self) -> None:
        every, max_lr = self.every_n_steps, self.max_lr
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"every_n_steps must be a whole number of at least 1, got {every!r}.")
        remedy_named(self.on_collapse)
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError(f"on_event must be a function that takes an Event, got {self.on_event!r}.")
        if not isinstance(self.snapshot_dir, str | os.PathLike | None):
            raise TypeError(f"snapshot_dir must be the path of a folder, got {self.snapshot_dir!r}.")
        if max_lr is not None and max_lr != math.inf and not _is_positive(max_lr):
            raise ValueError(f"max_lr must be a positive learning rate, or None, got {max_lr!r}.")
        if self.qk_clip is not None and not _is_positive(self.qk_clip):
            raise ValueError(
                f"qk_clip must be a limit on the logits, such as 100.0, or None, got {self.qk_clip!r}."
            )
        limit = self.limit_updates
        if not isinstance(limit, bool) and limit != math.inf and not _is_positive(limit):
            raise ValueError(
                f"limit_updates must be True, False or a spectral norm such as 0.05, got {limit!r}."
            )
        if not isinstance(self.skip_bad_steps, bool):
            raise ValueError(f"skip_bad_steps must be True or False, got {self.skip_bad_steps!r}.")

    @property
    def own_folder(self) -> str | None:
        """The ``snapshot_dir`` if the user has chosen it. Their data is written nowhere else."""
        is_own = self.snapshot_dir and not isinstance(self.snapshot_dir, _TrainersFolder)
        return os.path.expanduser(self.snapshot_dir) if self.snapshot_dir and is_own else None

    @property
    def remedy(self) -> type[Remedy]:
        return remedy_named(self.on_collapse)

    def arguments(self, log_dir: Callable[[], Folder]) -> dict[str, Any]:
        """Return them for a trainer's monitor. Its folder takes the checkpoints, unless another is given."""
        needs_folder = self.remedy.writes_checkpoints and not self.snapshot_dir
        folder = log_dir() if needs_folder else None
        return vars(self) | ({"snapshot_dir": _TrainersFolder(os.fspath(folder))} if folder else {})


def _is_positive(value: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < value < math.inf
