"""The state of a run: reading it, putting it back whole or not at all, and keeping two copies of it."""

import copy
import shutil
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import is_managed_by_fsdp, tree_leaves, tree_map, tree_map_only
from ..optimizers import unwrapped
from ..ranks import together
from ..reparam.in_optimizer import KEY

State = dict[str, Any]

_LONGEST_GAP = 1000  # steps


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def is_due(step: int, kept: Mapping[int, object]) -> bool:
    """Often while a run is young and changes fast, then ever more rarely, since each copy costs time."""
    return not kept or step - max(kept) >= max(1, min(step // 5, _LONGEST_GAP))


def brief(error: Exception) -> str:
    """For an event. torch lists every key that does not fit."""
    return " ".join(str(error).split())[:300]


def unique_name() -> str:
    """So that runs which share a folder, resumed ones too, never touch each other's files."""
    return f"stabilizer-{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True)
class Run:
    """Everything that going back in time has to restore."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    others: Mapping[str, Stateful]

    def sharded_by(self) -> str | None:
        """What keeps a rank from holding the whole state, if anything does."""
        for optimizer in (inner for outer in self.optimizers for inner in unwrapped(outer)):
            if hasattr(optimizer, "consolidate_state_dict") or "deepspeed" in type(optimizer).__module__:
                return type(optimizer).__name__
        if any(map(is_managed_by_fsdp, self.model.modules())):
            return "FSDP"
        return "DTensor" if any(hasattr(p, "device_mesh") for p in self.model.parameters()) else None

    def state(self) -> State:
        """Not a copy. Of the optimizers' groups, which hold the present rate, it has only σReparam's part."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            KEY: [[group.get(KEY) for group in optimizer.param_groups] for optimizer in self.optimizers],
            "others": {name: other.state_dict() for name, other in self.others.items()},
        }

    def restore(self, state: State) -> None:
        """Load ``state`` on every rank, or raise on every rank with nothing changed. It is used up."""
        with together():
            present = host_copy(self.state())
        try:
            with together():
                self._load(state)
        except Exception:
            # Loading goes in a fixed order, so if it fails at the same place again, all before it is undone.
            with suppress(Exception):
                self._load(present)
            raise
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _load(self, state: State) -> None:
        self.model.load_state_dict(state["model"])
        reparams = state.get(KEY) or [[] for _ in self.optimizers]  # format 1 had none
        for optimizer, moments, reparam in zip(self.optimizers, state["optimizers"], reparams, strict=True):
            loaded = optimizer.state_dict() | {"state": moments}
            for group, batches in zip(loaded["param_groups"], reparam, strict=False):
                group.update({KEY: batches} if batches else {})
            optimizer.load_state_dict(loaded)
        for name, other in self.others.items():
            if saved := state["others"].get(name):
                other.load_state_dict(saved)


class Snapshots:
    """At most two states, the same on every rank. Their tensors are in host memory, or under ``folder``."""

    def __init__(self, folder: str | None) -> None:
        self.kept: dict[int, State] = {}  # by the step that follows it, oldest first
        self._folder = None if folder is None else Path(folder, unique_name())
        if self._folder is not None:
            try:
                with together():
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
            with together():
                self.kept[step] = host_copy(state()) if self._folder is None else self._write(step, state())
        except Exception:
            self._drop(step)
            raise

    def read(self, step: int) -> State:
        """A copy of its own: an optimizer would otherwise train the snapshot's tensors in place."""
        if self._folder is None:
            return host_copy(self.kept[step])
        tensors = iter(torch.load(self._path(step), "cpu", weights_only=True))
        state: State = tree_map(lambda x: next(tensors) if x is Tensor else copy.deepcopy(x), self.kept[step])
        return state

    def keep_only(self, step: int | None) -> None:
        for other in [other for other in self.kept if other != step]:
            self._drop(other)

    def close(self) -> None:
        self.kept.clear()
        if self._folder is not None:
            self._remove_folder()

    def _write(self, step: int, state: State) -> State:
        """Only tensors go to the file, so that it can be read back whatever else the state holds."""
        self._path(step).parent.mkdir(parents=True, exist_ok=True)
        torch.save(
            [leaf.detach() for leaf in tree_leaves(state) if isinstance(leaf, Tensor)], self._path(step)
        )
        return host_copy(tree_map_only(Tensor, lambda _: Tensor, state))

    def _drop(self, step: int) -> None:
        self.kept.pop(step, None)
        if self._folder is not None:
            with suppress(OSError):  # the folder goes in the end; raising here would leave the other ranks
                self._path(step).unlink()

    def _path(self, step: int) -> Path:
        assert self._folder is not None
        return self._folder / f"snapshot-{step}.pt"


def host_copy(state: State) -> State:
    def duplicate(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)

    copied: State = tree_map(duplicate, state)
    return copied
