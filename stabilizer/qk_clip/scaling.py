"""Scale the rows that make a head's queries and keys, so that its logits shrink by a given factor.

As in Kimi K2 (arXiv 2507.20534), the optimizer's moments are left alone. Its copies of the weights are
scaled too, or its next step would undo the clip. Each rank scales its own shard.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import local_shard, shard_numbers
from ..optimizers import innermost, weight_copies
from ..reparam import editing_wrapped_weight, plain_parameters, refit_after_edit, wrapped_gamma


@dataclass(frozen=True)
class HeadRows:
    """The heads' part of one weight or bias. The tensors have its axes, with a size of 1 along its rows."""

    module: nn.Module
    name: str
    heads: Tensor  # each row's head
    powers: Tensor  # of the head's factor: 1, ½, or 0 for a row that is no single head's
    positions: list[Tensor]  # for each axis, where these rows lie in the whole weight

    @property
    def weight(self) -> Tensor:
        """The parameter, looked up anew since FSDP swaps it. Under σReparam's wrapper it is W."""
        return plain_parameters(self.module)[self.name]

    def factors(self, by_head: Tensor) -> Tensor:
        """Return what to multiply this rank's shard of the weight by, given the logits' factors [heads].

        Under FSDP the shard is only a part of what the rows were found in.
        """
        factors = by_head[self.heads] ** self.powers
        for axis, (found, held) in enumerate(zip(self.positions, shard_numbers(self.weight), strict=True)):
            if factors.shape[axis] > 1:
                factors = factors.index_select(axis, torch.searchsorted(found, held))
        return factors


@torch.no_grad()
def scale_heads(layers: Iterable[tuple[Sequence[HeadRows], Tensor]], optimizers: Sequence[Optimizer]) -> None:
    """Multiply each layer's logits by its factors [heads]. Every rank that holds a layer must call it."""
    edits = [(rows, rows.factors(by_head.double())) for found, by_head in layers for rows in found]
    copies: dict[int, dict[int, Tensor]] = defaultdict(dict)  # two optimizers may share their state
    for optimizer in optimizers:
        for key, tensors in weight_copies(optimizer).items():
            copies[key] |= {id(tensor): tensor for tensor in tensors}
    for rows, factors in edits:
        if (gamma := wrapped_gamma(rows.module, rows.name)) is not None:
            before = local_shard(gamma).clone()
            with editing_wrapped_weight(rows.module, rows.name):
                _multiply([rows.weight], factors)
            _multiply(copies[id(gamma)].values(), (local_shard(gamma) / before).nan_to_num(1.0))
        else:
            _multiply([rows.weight], factors)
        _multiply(copies[id(rows.weight)].values(), factors)
    for optimizer in dict.fromkeys(map(innermost, optimizers)):
        refit_after_edit(optimizer, [rows.weight for rows, _ in edits])


def _multiply(tensors: Iterable[Tensor], factors: Tensor) -> None:
    for values in map(local_shard, tensors):
        own = factors.to(torch.promote_types(values.dtype, torch.float32))
        values.mul_(own.to(values.device, non_blocking=not values.is_cpu))
