"""One rank's readings to those of the whole run.

Every number either adds up or is a maximum, so a sample takes two all-reduces on any number of ranks.
Each share of a layer's heads is pooled on its own, and the shares are then put side by side.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..measuring import Tally
from ..ranks import Entry, Pool
from ..stats.totals import MAX_LOGIT
from .placement import Placement

MAX_LOSSES = 64  # of single steps, from which the loss's noise is read


@dataclass
class Readings:
    """What goes into a sample."""

    tally: Tally = field(default_factory=Tally)
    loss_sum: Tensor | float = 0.0
    loss_count: int = 0
    losses: list[Any] = field(default_factory=list)  # of the latest steps
    lr: Tensor | float | None = None
    norms: dict[str, Tensor] = field(default_factory=dict)
    signals: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # sums, by module and parameter
    witnesses: dict[str, Tensor] = field(default_factory=dict)  # by layer
    unlike: list[str] = field(default_factory=list)  # the layers whose witnesses differ between ranks


def entries_of(readings: Readings, placement: Placement) -> dict[Any, Entry]:
    """It waits for the device once."""
    totals = {name: t for name, t in readings.tally.totals.items() if t is not None}
    numbers: list[Any] = [readings.loss_sum, readings.lr, *readings.losses]
    named: list[dict[Any, Tensor]] = [totals, readings.norms, readings.signals, readings.witnesses]
    tensors = [*(t for one in named for t in one.values()), *(n for n in numbers if isinstance(n, Tensor))]
    fetched = iter(_fetch(tensors))
    found, norms, signals, witnesses = ({name: next(fetched) for name in one} for one in named)
    loss_sum, lr, *losses = (next(fetched)[0] if isinstance(n, Tensor) else n for n in numbers)

    entries: dict[Any, Entry] = {}
    for layer in readings.tally.totals:
        if layer in found:
            cut = MAX_LOGIT * totals[layer].shape[1]
            sums, peaks = found[layer][:cut], found[layer][cut:]
            key = "layer", placement.stage(layer), layer, *placement.share(layer), len(peaks)
            entries[key] = _with_nans(sums, peaks)
        else:
            entries["miss", placement.stage(layer), layer, readings.tally.misses[layer]] = Entry()
    blank = [0.0] * (MAX_LOSSES - len(losses))
    entries["loss",] = Entry([loss_sum, readings.loss_count, *blank, *losses, *blank, *[1.0] * len(losses)])
    if lr is not None:
        entries["lr",] = _with_nans([], [float(lr)])
    entries |= {("norm", name): _with_nans([], norm) for name, norm in norms.items()}
    entries |= {("signal", *name): Entry(sums) for name, sums in signals.items()}
    for layer, values in witnesses.items():
        entries["witness", layer, placement.share(layer)] = _with_nans([], [sum(values), -sum(values)])
    return entries


def pooled(own: dict[Any, Entry], pool: Pool) -> Readings:
    """On the host, and the same on every rank."""
    readings, shares, misses, stages = Readings(), defaultdict(list), dict[str, str](), dict[str, int]()
    for (kind, *key), entry in pool.reduce(own).items():
        sums, peaks = _nans_back(entry)
        if kind == "layer":
            stages.setdefault(key[1], key[0])
            totals = torch.tensor([*sums, *peaks], dtype=torch.float32, device="cpu").view(-1, len(peaks))
            shares[key[1]].append((key[2], key[3], totals))
        elif kind == "miss":
            stages.setdefault(key[1], key[0])
            misses.setdefault(key[1], key[2])
        elif kind == "loss":
            readings.loss_sum, readings.loss_count = sums[0], round(sums[1])
            steps = zip(sums[2 : 2 + MAX_LOSSES], sums[2 + MAX_LOSSES :], strict=True)
            readings.losses = [total / ranks for total, ranks in steps if ranks]
        elif kind == "lr":
            readings.lr = peaks[0]
        elif kind == "norm":
            readings.norms[key[0]] = torch.tensor(peaks[0], device="cpu")
        elif kind == "signal":
            readings.signals[key[0], key[1]] = torch.tensor(sums, device="cpu").view(-1, 2)
        elif peaks[0] > -peaks[1]:
            readings.unlike.append(key[0])
    for layer in sorted(stages, key=stages.__getitem__):
        whole = misses.get(layer) or _side_by_side(sorted(shares[layer], key=lambda share: share[0]))
        readings.tally.miss(layer, whole) if isinstance(whole, str) else readings.tally.add(layer, whole)
    return readings


def _side_by_side(shares: list[tuple[int, int, Tensor]]) -> Tensor | str:
    """A layer's totals, or why there are none."""
    if [share[:2] for share in shares] != [(i, len(shares)) for i in range(len(shares))]:
        return "the ranks disagree about its heads, or those that hold some of them could not measure it"
    one, *others = parts = [totals for _, _, totals in shares]
    # Some plans gather q and k, so that every rank has all heads. Those of a blank model are alike anyway.
    alike = all(x.shape == one.shape and torch.allclose(x, one, rtol=1e-5, atol=0) for x in others)
    return one if alike and one[MAX_LOGIT].any() else torch.cat(parts, 1)


def _with_nans(sums: list[float], peaks: list[float]) -> Entry:
    """An all-reduce's maximum may lose a NaN, so they are counted."""
    nans = list(map(math.isnan, peaks))
    return Entry([*sums, *nans], [-math.inf if nan else x for x, nan in zip(peaks, nans, strict=True)])


def _nans_back(entry: Entry) -> tuple[list[float], list[float]]:
    cut = len(entry.sums) - len(entry.peaks)
    peaks = [math.nan if nans else x for x, nans in zip(entry.peaks, entry.sums[cut:], strict=True)]
    return list(entry.sums[:cut]), peaks


def _fetch(tensors: list[Tensor]) -> list[list[float]]:
    if not tensors:
        return []
    device = tensors[0].device
    flat = torch.cat([tensor.detach().flatten().to(device, torch.float32) for tensor in tensors]).cpu()
    return [part.tolist() for part in flat.split([tensor.numel() for tensor in tensors])]
