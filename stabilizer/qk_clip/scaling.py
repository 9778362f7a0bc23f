"""QK-clip: scale the rows that make a head's queries and keys, so that its logits shrink by a given factor.

As in Kimi K2 (arXiv 2507.20534), the optimizer's moments are left alone. Its copies of the weights are
scaled too, or its next step would undo the clip. Each rank scales its own shard.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import live_instances
from ..distributed import local_shard, shard_numbers
from ..optimizers import innermost, unwrapped, weight_copies
from ..reparam import editing_wrapped_weight, plain_parameters, refit_after_edit, wrapped_gamma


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
        return plain_parameters(self.module)[self.name]

    def factors(self, by_head: Tensor) -> Tensor:
        """For this rank's shard, which under FSDP is only a part of what the rows were found in."""
        factors = by_head[self.heads] ** self.powers
        for axis, (found, held) in enumerate(zip(self.numbers, shard_numbers(self.weight), strict=True)):
            if factors.shape[axis] > 1:
                factors = factors.index_select(axis, torch.searchsorted(found, held))
        return factors


class Trainers:
    """The optimizers that train a model, whether or not the monitor was given them."""

    def __init__(self, model: nn.Module, given: Sequence[Optimizer]) -> None:
        self._model, self._given = model, given
        self._found = WeakSet[Optimizer]()
        self._misses = 0  # times that some weight was in none of them

    def of(self, weights: Sequence[Tensor]) -> list[Optimizer]:
        """Those that hold any of these weights."""
        wanted = set(map(id, weights))
        return [one for one in self._known(wanted) if not wanted.isdisjoint(map(id, _held(one)))]

    def has_master(self, weights: Sequence[Tensor]) -> bool:
        """Whether, in the place of any of these weights, an optimizer holds a copy in a higher precision."""
        narrow = [weight for weight in weights if weight.itemsize < 4]
        if not narrow:
            return False
        held = [tensor for one in self._known(set(map(id, narrow))) for tensor in _held(one)]
        own, trained = set(map(id, self._model.parameters())), set(map(id, held))
        return any(
            torch.equal(local_shard(master).to(local_shard(weight)), local_shard(weight))
            for weight in narrow
            if id(weight) not in trained
            for master in held
            if id(master) not in own and master.shape == weight.shape and master.itemsize > weight.itemsize
        )

    def _known(self, wanted: set[int]) -> list[Optimizer]:
        known = [*self._given, *self._found]
        if wanted <= {id(tensor) for one in known for tensor in _held(one)}:
            return known
        self._misses += 1
        if self._misses.bit_count() == 1:  # The search is slow, and there may be nothing to find.
            live = [one for one in live_instances(Optimizer) if hasattr(one, "param_groups")]
            inner = {id(one) for outer in live for one in unwrapped(outer)[1:]}
            inner |= {id(one) for outer in self._given for one in unwrapped(outer)}
            self._found = WeakSet(one for one in live if id(one) not in inner)
        return [*self._given, *self._found]


@torch.no_grad()
def scale_heads(layers: Iterable[tuple[Sequence[Rows], Tensor]], optimizers: Sequence[Optimizer]) -> None:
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
        values.mul_(factors.to(values.device, torch.promote_types(values.dtype, torch.float32)))


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
