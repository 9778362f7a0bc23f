"""The two states of a run that it can go back to, in host memory or on disk."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

State = dict[str, Any]


class Snapshots:
    """Keeps at most two. ``agree(ok)`` says whether all ranks succeeded, so that all keep the same ones."""

    def __init__(self, folder: Path | None, agree: Callable[[bool], bool]) -> None:
        self._folder, self._agree = folder, agree
        self._kept: dict[int, State | Path] = {}

    @property
    def steps(self) -> list[int]:
        """Oldest first."""
        return list(self._kept)

    def add(self, step: int, state: Callable[[], State]) -> None:
        """Keep ``state()`` in place of the older snapshot. After a failure the newer one is still there."""
        for old in self.steps[:-1]:
            self.drop(old)  # first, so that there are never three
        try:
            with self._together():
                self._kept[step] = self._store(step, state())
        except Exception:
            self.drop(step)
            raise

    def rewind(self) -> tuple[int, State]:
        """The older snapshot, which becomes the only one."""
        with self._together():
            step, *later = self.steps
            state = self.read(step)
        for other in later:
            self.drop(other)
        return step, state

    def read(self, step: int) -> State:
        """A copy of its own: an optimizer would otherwise train the snapshot's tensors in place."""
        kept = self._kept[step]
        return torch.load(kept, "cpu", weights_only=True) if isinstance(kept, Path) else _host_copy(kept)

    def drop(self, step: int) -> None:
        kept = self._kept.pop(step, None)
        if isinstance(kept, Path):
            kept.unlink(missing_ok=True)

    def clear(self) -> None:
        for step in self.steps:
            self.drop(step)
        if self._folder is not None and self._folder.exists():
            self._folder.rmdir()

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._agree(False)
            raise
        if not self._agree(True):
            raise RuntimeError("it failed on another rank")

    def _store(self, step: int, state: State) -> State | Path:
        if self._folder is None:
            return _host_copy(state)
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"snapshot-{step}.pt"
        partial = path.with_suffix(".partial")
        try:
            torch.save(state, partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        return path


def _host_copy(state: State) -> State:
    def duplicate(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)

    copied: State = tree_map(duplicate, state)
    return copied
