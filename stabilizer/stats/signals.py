"""Signals beyond attention, from a few entries of each weight matrix before and after a step.

Looking at the weights, and not at an optimizer's state, works with any optimizer and under ``torch.compile``.
A signal is the root of a ratio of two sums of squares, so that ranks and shards pool by adding. To add one,
give it a line in ``SIGNALS``: it is then measured, logged and kept in the benchmark's traces.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import median_low
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import local_shard

ENTRIES = 1024  # of each matrix

# (before, after), both [matrices, ENTRIES] -> the numerator's and the denominator's entries
SIGNALS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "update_ratio": lambda before, after: (after - before, before),
    "weight_rms": lambda before, after: (after, (before != 0).float()),  # none until it has left zero
}

Matrix = tuple[str, str, tuple[int, ...]]  # its module's name, its own, and its shape on this rank


class Probe(NamedTuple):
    matrices: list[Matrix]
    entries: Tensor  # [matrices, ENTRIES]


@torch.no_grad()
def probe(model: nn.Module, names: Mapping[int, str]) -> Probe | None:
    """The same entries of every trainable matrix each time. ``names`` has the modules' names by id."""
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
    """Evenly spread, and padded with zeros."""
    flat = weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True)).reshape(-1)
    if len(flat) < ENTRIES:
        return F.pad(flat, (0, ENTRIES - len(flat)))
    step = len(flat) // ENTRIES
    while math.gcd(step, len(flat)) > 1:  # or it would keep to a few columns
        step -= 1
    return flat[::step][:ENTRIES]


def signal_totals(before: Probe | None, after: Probe | None) -> tuple[list[Matrix], Tensor] | None:
    """The matrices and their sums [matrices, signals, 2], or None if the model is no longer the same."""
    if before is None or after is None or before.matrices != after.matrices:
        return None
    terms = [term for signal in SIGNALS.values() for term in signal(before.entries, after.entries)]
    return after.matrices, torch.stack(terms, 1).square().sum(2).unflatten(1, (-1, 2))


def by_block(totals: Mapping[tuple[str, str], Tensor]) -> dict[str, dict[str, float]]:
    """Signal -> block -> its median matrix's value. A matrix that is zero or did not move has none.

    A block is a module's name up to its first number, as in ``layers.3``, or else the whole name.
    """
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (module, _), sums in totals.items():
        block = re.sub(r"((^|\.)\d+)\..*", r"\1", module)
        for signal, (top, bottom) in zip(SIGNALS, sums.tolist(), strict=True):
            if 0 < top < math.inf and 0 < bottom < math.inf:
                values[signal][block].append(math.sqrt(top / bottom))
    return {
        signal: {block: median_low(x) for block, x in blocks.items()} for signal, blocks in values.items()
    }
