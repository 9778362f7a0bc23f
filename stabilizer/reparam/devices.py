"""Computing beside the model: without waiting for its device, and unseen by what records its operations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from .._torch import has_dispatch_modes, without_dispatch_modes

_HOST_DEVICES = ("cpu",)  # whose values can be read at no cost


def reading_syncs(tensor: Tensor) -> bool:
    """Return whether reading a value of this tensor waits for a device."""
    return tensor.device.type not in _HOST_DEVICES


def untracked(device: torch.device) -> AbstractContextManager[None]:
    """Hide a block's operations from autograd, autocast and the cache of selective checkpointing."""
    if has_dispatch_modes() or torch.is_autocast_enabled(device.type):
        return _without_any_mode(device)
    return torch.no_grad()  # The usual case, at a fraction of the cost.


@contextmanager
def _without_any_mode(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False), without_dispatch_modes():
        yield
