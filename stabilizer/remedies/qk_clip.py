"""QK-clip: scale the rows that make a head's queries and keys, so that its logits shrink by a given factor.

As in Kimi K2 (arXiv 2507.20534), the optimizer's moments are left alone. Each rank scales its own shard.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..dtensors import local, shard_numbers
from ..reparam.editing import follow_in_optimizer, keeping_scale, plain_weights
from ..reparam.layer import Wrapped


@dataclass(frozen=True)
class Rows:
    """The heads' part of one weight or bias. The tensors have its axes, with a size of 1 along its rows."""

    module: nn.Module
    name: str
    heads: Tensor
    powers: Tensor  # of the head's factor: 1, ½, or 0 for a row that is no single head's
    numbers: list[Tensor]  # for each axis, where these rows lie in the whole weight

    @property
    def weight(self) -> Tensor:
        """Looked up anew, since FSDP swaps it. Under σReparam's wrapper it is W."""
        return plain_weights(self.module)[self.name]

    def factors(self, by_head: Tensor) -> Tensor:
        """For this rank's shard, which under FSDP is only a part of what the rows were found in."""
        factors = by_head[self.heads] ** self.powers
        for axis, (found, held) in enumerate(zip(self.numbers, shard_numbers(self.weight), strict=True)):
            if factors.shape[axis] > 1:
                factors = factors.index_select(axis, torch.searchsorted(found, held))
        return factors


@torch.no_grad()
def scale_heads(layers: Iterable[tuple[Sequence[Rows], Tensor]], optimizers: Sequence[Optimizer]) -> None:
    """Multiply each layer's logits by its factors [heads]. Every rank that holds a layer must call it."""
    edits: dict[int, tuple[Rows, Tensor]] = {}
    for found, by_head in layers:
        for rows in found:  # a weight that several layers share is scaled once, for the greatest need
            key, factors = id(rows.weight), rows.factors(by_head.double())
            edits[key] = rows, factors.minimum(edits[key][1]) if key in edits else factors
    for rows, factors in edits.values():
        wrapped = isinstance(rows.module, Wrapped) and rows.name in rows.module._wrapped_names
        with keeping_scale(rows.module, rows.name) if wrapped else nullcontext():
            values = local(rows.weight)
            values.mul_(factors.to(values.device, torch.promote_types(values.dtype, torch.float32)))
    for optimizer in optimizers:
        follow_in_optimizer(optimizer, [rows.weight for rows, _ in edits.values()])
