"""The processes of a distributed run. Without ``torch.distributed`` there is one.

They talk by all-reduce and broadcast only, so that a rank's traffic does not grow with their number. Every
rank must make the same calls.
"""

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from math import inf
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")
Key = TypeVar("Key", bound=Hashable)

# For each open `raise_on_all_ranks`, the error that every rank has heard of.
_blocks: list[Exception | None] = []
_model: list[weakref.ref[torch.nn.Module]] = []  # the latest that was given to `communicate_beside`


def communicate_beside(model: torch.nn.Module) -> None:
    """Have NCCL use the model's GPU. Without ``set_device``, every rank's current one is the first."""
    _model[:] = [weakref.ref(model)]


def is_first_rank() -> bool:
    return rank() == 0


def is_distributed() -> bool:
    """Whether there are several ranks."""
    return world_size() > 1


def barrier() -> None:
    """Wait until every rank has come here. It is an all-reduce, which every backend has."""
    all_reduce_max([0.0])


def all_reduce_max(own: Sequence[float]) -> list[float]:
    """Return the largest of the ranks' values, place by place. None may be NaN."""
    return _reduce(own, "MAX")


def sum_over_ranks(own: torch.Tensor) -> torch.Tensor:
    """Add a tensor up over all ranks, without waiting for its device. It may be overwritten."""
    if not is_distributed():
        return own
    total = own if own.device.type in _backend_devices() else own.to(_collective_device())
    dist.all_reduce(total)
    return total.to(own.device)


def broadcast_first(own: Value | None) -> Value | None:
    """Return the value of the lowest rank that has one, or None if no rank has."""
    if not is_distributed():
        return own
    (source,) = all_reduce_max([-inf if own is None else -rank()])
    box = [own]
    if source > -inf:
        dist.broadcast_object_list(box, int(-source), device=_collective_device())
    return box[0]


def all_gather_unique(own: Sequence[Key]) -> list[Key]:
    """Return every rank's items, each once.

    It takes a broadcast for each rank that adds to those of the lower ones.
    """
    known: dict[Key, None] = {}
    while news := broadcast_first([item for item in own if item not in known] or None):
        known |= dict.fromkeys(news)
    return list(known)


@contextmanager
def raise_on_all_ranks() -> Iterator[None]:
    """If the block fails on any rank it raises on all, so that they go on to do the same.

    A block may hold a collective if an inner block ends just before it. A rank that has failed earlier then
    meets the others at that end, and none enters the collective.
    """
    if not is_distributed():
        yield
        return
    _blocks.append(None)
    try:
        try:
            yield
        except Exception as error:
            if error is not _blocks[-1]:
                broadcast_first(f"on rank {rank()}, {type(error).__name__}: {error}")
            raise
        if failure := broadcast_first(None):
            raise RuntimeError(failure)
    except Exception as error:
        _blocks[:] = [error] * len(_blocks)
        raise
    finally:
        _blocks.pop()


class Entry(NamedTuple):
    """Numbers that pool by adding, and numbers that pool by taking the greatest."""

    sums: Sequence[float] = ()
    peaks: Sequence[float] = ()


class KeyedAllReduce:
    """Pools entries by key, although each rank may have other keys.

    The ranks keep a layout of the keys in common. Only keys that are new to it travel as text.
    """

    def __init__(self) -> None:
        self._layout: list[tuple[Any, int, int]] = []  # with the lengths of the sums and the peaks

    def reduce(self, own: Mapping[Any, Entry]) -> dict[Any, Entry]:
        """In the order of the first rank, followed by what each later one adds."""
        if not is_distributed():
            return dict(own)
        places = {(key, len(one.sums), len(one.peaks)): i for i, (key, one) in enumerate(own.items())}
        entries = dict(zip(places, own.values(), strict=True))
        while True:
            known = set(self._layout)
            news = [slot for slot in places if slot not in known]
            peaks = [float(bool(news))]  # whether any rank has news
            for slot in self._layout:
                peaks.append(-(rank() << 24) - places.get(slot, inf))  # which gives the order
                peaks += entries[slot].peaks if slot in entries else [-inf] * slot[2]
            if not next(all_peaks := iter(all_reduce_max(peaks))):
                break
            self._layout += all_gather_unique(news)
        sums = [
            x for slot in self._layout for x in (entries[slot].sums if slot in entries else [0] * slot[1])
        ]
        all_sums, found = iter(_reduce(sums, "SUM")), []
        for slot in self._layout:
            order = -next(all_peaks)
            found.append((order, slot, Entry([*islice(all_sums, slot[1])], [*islice(all_peaks, slot[2])])))
        found = sorted((one for one in found if one[0] < inf), key=lambda one: one[0])
        self._layout = [slot for _, slot, _ in found]
        return {slot[0]: entry for _, slot, entry in found}


def _reduce(own: Sequence[float], how: str) -> list[float]:
    if not is_distributed() or not own:
        return list(own)
    values = torch.tensor(own, dtype=torch.float64, device=_collective_device())
    dist.all_reduce(values, getattr(dist.ReduceOp, how))
    return values.tolist()


def _collective_device() -> torch.device:
    """Return where to put numbers from the host: there if a backend takes them, or else beside the model."""
    kinds = _backend_devices()
    if "cpu" in kinds:
        return torch.device("cpu")
    model = _model[0]() if _model else None
    devices = (weight.device for weight in ([] if model is None else model.parameters()))
    return next((device for device in devices if device.type == kinds[0]), torch.device(kinds[0]))


def _backend_devices() -> list[str]:
    return [backend.partition(":")[0] for backend in dist.get_backend_config().split(",")]


def rank() -> int:
    return dist.get_rank() if _has_process_group() else 0


def world_size() -> int:
    return dist.get_world_size() if _has_process_group() else 1


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
