"""The processes of a distributed run. Without ``torch.distributed`` there is one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def is_first_rank() -> bool:
    return not _distributed() or dist.get_rank() == 0


def is_alone() -> bool:
    return not _distributed() or dist.get_world_size() == 1


def gather(own: Value) -> list[Value]:
    """Each rank's value, in order. Every rank must call it."""
    values = [own] * (dist.get_world_size() if _distributed() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, own)
    return values


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on any rank it raises on all, so that they go on to do the same."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(gather("")):
        if failure:
            raise RuntimeError(f"on rank {rank}, {failure}")


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
