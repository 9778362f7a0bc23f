"""Copies of a run's state in host memory. From a GPU they are queued, so that the host does not wait."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._torch import tree_leaves, tree_map
from ..distributed import with_local_shards

State = dict[str, Any]

_MAX_SLAB_BYTES = 2**30  # unless one tensor needs more
_ALIGNMENT = 64  # bytes


def host_copy(state: State) -> State:
    """Copy this rank's part of a state into host memory."""
    copied: State = tree_map(to_host, with_local_shards(state))
    return copied


class QueuedCopy:
    """A `host_copy` that GPUs fill in turn with their other work. So later steps cannot change it."""

    def __init__(self, state: State) -> None:
        state = with_local_shards(state)
        sources = {id(leaf): leaf.detach() for leaf in tree_leaves(state) if _is_on_gpu(leaf)}
        targets = dict(zip(sources, _pinned_like(list(sources.values())), strict=True))
        self._state: State = tree_map(lambda x: targets[id(x)] if id(x) in targets else to_host(x), state)
        self._devices = {source.device for source in sources.values()}
        for key, source in sources.items():
            targets[key].copy_(source, non_blocking=True)

    def result(self) -> State:
        """Wait for it, and return it. Its tensors may share memory, and must not be changed."""
        while self._devices:
            torch.cuda.synchronize(self._devices.pop())
        return self._state


def to_host(value: Any) -> Any:
    """Copy one value of a state."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _is_on_gpu(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.is_cuda and not value.is_quantized and value.numel() > 0


def _pinned_like(tensors: list[Tensor]) -> list[Tensor]:
    """Allocate pinned tensors like these. torch rounds each allocation up to a power of two, so they are
    packed into slabs of such sizes, the largest tensor first.
    """
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    remaining, found = sum(sizes), {}
    free: list[Tensor] = []  # the rest of each slab
    for i in sorted(range(len(tensors)), key=sizes.__getitem__, reverse=True):
        slab = next((number for number, rest in enumerate(free) if len(rest) >= sizes[i]), len(free))
        if slab == len(free):
            filled = min(1 << (remaining.bit_length() - 1), _MAX_SLAB_BYTES)
            size = max(filled, 1 << (sizes[i] - 1).bit_length())
            free.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
        like, own = tensors[i], free[slab][: tensors[i].nbytes]
        # With the strides of a dense source, or the copy would go through a temporary.
        found[i] = own.view(like.dtype).as_strided(like.shape, torch.empty_like(like, device="meta").stride())
        free[slab], remaining = free[slab][sizes[i] :], remaining - sizes[i]
    return [found[i] for i in range(len(tensors))]
