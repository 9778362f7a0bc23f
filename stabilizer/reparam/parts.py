"""The parts in which a batch's weights are multiplied and rescaled.

On a GPU, launching a kernel on a small matrix takes longer than running it. So small matrices of one shape
are copied into a stack, worked on as one tensor, and copied back. Any other weight is a part by itself, and
is edited in place, since there the copies would cost more than the launches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import foreach_copy_
from ..distributed import MatrixShard
from .products import is_worth_stacking, stack_size


class Part(NamedTuple):
    """One weight, or several that are seen as one stack [weights, ...]."""

    places: slice  # among the batch's weights
    layout: MatrixShard  # of the weight or the stack. Only its `matrix` and its indices are of use.

    def read(self, tensors: Sequence[Tensor], scratch: Tensor | None = None) -> Tensor:
        """Return its share of ``tensors``, which has one for each weight. A stack may lie in ``scratch``."""
        own = list(tensors[self.places])
        if len(own) == 1:
            return own[0]
        if scratch is None or scratch.dtype != own[0].dtype:
            return torch.stack(own)
        return torch.stack(own, out=scratch[: len(own) * own[0].numel()].view(len(own), *own[0].shape))

    @contextmanager
    def editing(self, tensors: Sequence[Tensor], scratch: Tensor | None = None) -> Iterator[Tensor]:
        """Yield what `read` gives, and see that changes to it reach ``tensors``."""
        yield (values := self.read(tensors, scratch))
        if len(own := list(tensors[self.places])) > 1:
            foreach_copy_(own, values.unbind())


def split_into_parts(shards: Sequence[MatrixShard], kinds: Sequence[object]) -> list[Part]:
    """Cover the shards in order. Only those with equal ``kinds`` share a stack."""

    def likeness(place: int) -> object:
        values, shape, *indices = shards[place]
        has_slices = not any(isinstance(index, Tensor) for index in indices)
        can_stack = len(shape) == 2 and has_slices and is_worth_stacking(values)
        return (values.shape, values.dtype, shape, indices, kinds[place]) if can_stack else place

    parts = []
    for _, run in groupby(range(len(shards)), likeness):
        first, *others = run
        shard, end = shards[first], first + 1 + len(others)
        size = stack_size(shard.values) if others else 1
        for start in range(first, end, size):
            count = min(size, end - start)
            layout = shard._replace(shape=[count, *shard.shape]) if count > 1 else shard
            parts.append(Part(slice(start, start + count), layout))
    return parts


def scratch_for(parts: Sequence[Part]) -> Tensor:
    """Allocate room for the largest stack among parts of one dtype and device."""
    stacks = (part for part in parts if part.places.stop - part.places.start > 1)
    entries = max((one.layout.shape[0] * one.layout.values.numel() for one in stacks), default=0)
    return parts[0].layout.values.new_empty(entries)
