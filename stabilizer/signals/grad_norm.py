"""The gradient's norm in each block and in the whole model, before clipping and without the loss scale."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._torch import called_from
from ..distributed import (
    FlatStack,
    flat_stack,
    fsdp1_shard_counts,
    is_dtensor,
    is_managed_by_fsdp1,
    local_shard,
    shard_count,
)
from ..gradients import after_each_backward, norms
from ..module_names import all_names
from ..records import WHOLE_MODEL
from .signal import Key, Signal, block_of


class GradNorm(Signal):
    """Each rank gives its squares times the number of shards, so their mean over the ranks is the total."""

    names = ("grad_norm",)
    _sums: Mapping[Key, Tensor] | Exception = MappingProxyType({})

    def before_step(self) -> None:
        self._sums = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        self._is_in_pipeline = self.placement.is_pipeline
        with after_each_backward(self._after_backward):
            yield
        if self._is_in_pipeline:  # whose schedule scales and reduces the gradients after its last pass
            self._measure()

    def sums(self) -> Mapping[Key, Tensor]:
        sums, self._sums = self._sums, {}
        if isinstance(sums, Exception):
            raise sums
        return sums

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        squares = {block: total / ranks for (block,), (total, ranks, seen) in sums.items() if seen}
        total = sum(squares.values())
        if not squares or (self.loss_scale.value is not None and not math.isfinite(total)):
            return {}  # an overflow that only the loss scale has caused
        return {"grad_norm": {block: math.sqrt(x) for block, x in (squares | {WHOLE_MODEL: total}).items()}}

    def _after_backward(self, loss: Tensor | None) -> None:
        self._is_in_pipeline |= called_from("torch.distributed.pipelining")
        # DeepSpeed scales and reduces them in buffers of its own, and leaves only some on the weights.
        if not self._is_in_pipeline and not called_from("deepspeed"):
            self._measure()

    def _measure(self) -> None:
        # Plain tensors do not say which are split and which are copies.
        if self.placement.has_plain_shards or flat_stack(self.model, []) is FlatStack.DEEPSPEED:
            return
        try:
            self.loss_scale.after_backward()
            self._sums = self._squares_by_block()
        except Exception as error:  # which must not leave the user's call of `backward`
            self._sums = error.with_traceback(None)

    @torch.no_grad()
    def _squares_by_block(self) -> dict[Key, Tensor]:
        """Return for each block the weighted sum of squares, a 1 for this rank, and a count of shards."""
        names, fsdp1_ranks = all_names(self.model)[0], fsdp1_shard_counts(self.model)
        blocks: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        seen: set[int] = set()
        for module in self.model.modules():
            for weight in module.parameters(recurse=False):
                if not weight.requires_grad or id(weight) in seen:
                    continue
                seen.add(id(weight))
                if id(module) not in fsdp1_ranks and is_managed_by_fsdp1(module):
                    return {}  # The wrapper, which knows the shards, lies outside the model that was given.
                own = blocks[block_of(names[id(module)])]
                if weight.grad is not None:
                    own.append((_own_part(weight), shard_count(weight, fsdp1_ranks.get(id(module), 1))))
        gradients = [gradient for own in blocks.values() for gradient, _ in own]
        if not gradients:
            return {}
        device = gradients[0].device
        # By a table of each block's places: a product would spread one block's NaN, and could run in TF32.
        widest = max(map(len, blocks.values()))
        table = [
            [[place, shards] for place, (_, shards) in enumerate(own, start)]
            + [[-1, 0]] * (widest - len(own))
            for own, start in zip(blocks.values(), _starts(blocks), strict=True)
        ]
        places, shards = torch.tensor(table, device="cpu").to(device, non_blocking=True).unbind(2)
        squares = self.loss_scale.remove(norms(gradients, device)).square()
        totals = (torch.cat([squares, squares.new_zeros(1)])[places] * shards).sum(1)
        rows = torch.stack([totals, torch.ones_like(totals), shards.sum(1).to(totals)], 1)
        return {(block,): row for block, row in zip(blocks, rows, strict=True)}


def _starts(blocks: Mapping[str, list[Any]]) -> list[int]:
    return list(accumulate(map(len, blocks.values()), initial=0))[:-1]


def _own_part(weight: Any) -> Tensor:
    """Return this rank's shard of the gradient, after any sum over the ranks that is still to come."""
    gradient = weight.grad
    if is_dtensor(gradient) and gradient.placements != weight.placements:
        gradient = gradient.redistribute(placements=weight.placements)
    return local_shard(gradient)
