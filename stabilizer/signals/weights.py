"""How large the weights are and how far a step moves them, from a few entries of each matrix.

Looking at the weights, and not at an optimizer's state, works with any optimizer and under ``torch.compile``.
Each value is the root of a ratio of two sums of squares.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median_low
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import local_shard, reshard
from ..module_names import all_names
from .signal import Key, Signal, block_of

ENTRIES = 1024  # of each matrix: enough for an error of a few percent, and too few to cost any time

Matrix = tuple[str, str, tuple[int, ...]]  # its module's name, its own, and its shape on this rank


class Probe(NamedTuple):
    matrices: list[Matrix]
    entries: Tensor  # [matrices, ENTRIES]


class WeightSignals(Signal):
    """The update ratio and the weights' root mean square. Each block gets the value of its median matrix."""

    names = ("update_ratio", "weight_rms")
    _before: Probe | None = None

    def before_step(self) -> None:
        self._before = None  # if the probe fails
        self._before = probe(self.model)

    def sums(self) -> Mapping[Key, Tensor]:
        before, self._before = self._before, None
        after = None if before is None else probe(self.model)
        if before is None or after is None or before.matrices != after.matrices:
            return {}
        old, new = before.entries, after.entries
        # Each name's numerator and denominator. An entry counts towards the size once it has left zero.
        squares = torch.stack([new - old, old, new, (old != 0).float()], 1).square().sum(2)
        return {matrix[:2]: own for matrix, own in zip(after.matrices, squares, strict=True)}

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        """A matrix that is zero or did not move has no value."""
        found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for (module, weight), squares in sums.items():
            # σReparam's wrapper divides its matrix by its norm, so that size says nothing.
            names = self.names[:1] if weight.endswith("weight_raw") else self.names
            for name, top, bottom in zip(names, squares[::2], squares[1::2], strict=False):
                if 0 < top < math.inf and 0 < bottom < math.inf:
                    found[name][block_of(module)].append(math.sqrt(top / bottom))
        return {name: {block: median_low(x) for block, x in blocks.items()} for name, blocks in found.items()}


@torch.no_grad()
def probe(model: nn.Module) -> Probe | None:
    """Read the same entries of every trainable matrix each time."""
    reshard(model)
    names = all_names(model)[0]
    found: dict[int, tuple[Matrix, Tensor]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, nn.UninitializedParameter) or not parameter.requires_grad:
                continue
            weight = local_shard(parameter)
            plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
            plain = plain and not weight.is_meta  # as between the steps of an offloaded layer
            if plain and weight.ndim > 1 and weight.numel() and weight.is_floating_point():
                found.setdefault(id(parameter), ((names[id(module)], name, tuple(weight.shape)), weight))
    if not found:
        return None
    matrices, weights = zip(*found.values(), strict=True)
    entries = torch.cat([_entries(weight).to(weights[0].device) for weight in weights])
    return Probe(list(matrices), entries.view(-1, ENTRIES).float())


def _entries(weight: Tensor) -> Tensor:
    """Return ``ENTRIES`` of them, evenly spread, and padded with zeros if there are fewer."""
    flat = weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True)).reshape(-1)
    if len(flat) < ENTRIES:
        return F.pad(flat, (0, ENTRIES - len(flat)))
    step = len(flat) // ENTRIES
    while math.gcd(step, len(flat)) > 1:  # or it would keep to a few columns
        step -= 1
    return flat[::step][:ENTRIES]
