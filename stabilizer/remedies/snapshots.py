"""Two copies of a run's state. Each rank keeps its own, which of a sharded run holds only its shards."""

import shutil
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from .._torch import tree_leaves, tree_map, tree_map_only
from ..distributed import raise_on_all_ranks, with_local_shards
from .host_memory import QueuedCopy, State

_LONGEST_GAP = 1000  # steps, so that a rollback late in a long run loses little


def is_snapshot_due(step: int, kept: Mapping[int, object]) -> bool:
    """Return whether to keep a state: often while a run is young, then more rarely, since each costs time."""
    return not kept or step - max(kept) >= max(1, min(step // 5, _LONGEST_GAP))


def unique_name() -> str:
    """Return a random name, so that runs which share a folder never touch each other's files."""
    return f"stabilizer-{uuid.uuid4().hex[:8]}"


class Snapshots:
    """At most two states, the same on every rank. Their tensors are in host memory, or under ``folder``."""

    def __init__(self, folder: str | None) -> None:
        self.kept: dict[int, QueuedCopy] = {}  # by the step that follows it, oldest first
        self._folder = None if folder is None else Path(folder, unique_name())
        if self._folder is not None:
            try:
                with raise_on_all_ranks():
                    self._folder.mkdir(parents=True)
            except (OSError, RuntimeError) as error:
                raise ValueError(
                    f"snapshot_dir={folder!r} cannot be written ({error}). Pass another folder, or none to "
                    "keep the snapshots in memory."
                ) from None
            # A plain loop may never say that it has ended.
            self._remove_folder = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def add(self, step: int, state: Callable[[], State]) -> None:
        """Keep a copy of ``state()`` in place of the older snapshot. After a failure the newer remains."""
        self.keep_only(max(self.kept, default=None))  # first, so that there are never three
        try:
            with raise_on_all_ranks():
                if self._folder is None:
                    self.kept[step] = QueuedCopy(state())
                else:
                    self.kept[step] = self._write(step, with_local_shards(state()))
        except Exception:
            self._drop(step)
            raise

    def read(self, step: int) -> State:
        """Return a snapshot itself, which must not be changed. A file is mapped, and takes no memory."""
        state = self.kept[step].result()
        if self._folder is not None:
            tensors = iter(torch.load(self._path(step), "cpu", weights_only=True, mmap=True))
            state = tree_map(lambda x: next(tensors) if x is Tensor else x, state)
        return state

    def keep_only(self, step: int | None) -> None:
        for other in [other for other in self.kept if other != step]:
            self._drop(other)

    def close(self) -> None:
        self.kept.clear()
        if self._folder is not None:
            self._remove_folder()

    def _write(self, step: int, state: State) -> QueuedCopy:
        """Write the tensors to a file, and return the rest, which ``weights_only`` might not read back."""
        self._path(step).parent.mkdir(parents=True, exist_ok=True)
        torch.save(
            [leaf.detach() for leaf in tree_leaves(state) if isinstance(leaf, Tensor)], self._path(step)
        )
        return QueuedCopy(tree_map_only(Tensor, lambda _: Tensor, state))

    def _drop(self, step: int) -> None:
        self.kept.pop(step, None)
        if self._folder is not None:
            with suppress(OSError):  # the folder goes in the end; raising here would leave the other ranks
                self._path(step).unlink()

    def _path(self, step: int) -> Path:
        assert self._folder is not None
        return self._folder / f"snapshot-{step}.pt"
