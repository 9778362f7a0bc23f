"""One rank's readings to those of the whole run.

Every number either adds up or is a maximum, so a sample takes two all-reduces on any number of ranks.
Each share of a layer's heads is pooled on its own, and the shares are then put side by side.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..detect import NAN_STREAK_STEPS
from ..distributed import Entry, Placement
from ..measuring import StatsAccumulator
from ..records import Sample, loss_noise
from ..signals import Key
from ..stats.totals import MAX_LOGIT
from .finite import non_finite_names, total_norm
from .losses import Losses

_MAX_LOSSES = 64  # of single steps, from which the loss's noise is read
_NAMED_WEIGHTS = 5  # of those that are not finite, on each rank


@dataclass
class Readings:
    """What one rank has for a sample, still on the device."""

    attention: StatsAccumulator = field(default_factory=StatsAccumulator)
    losses: Losses = field(default_factory=Losses)
    lr: Tensor | float | None = None
    weights: dict[str, Tensor] | None = None  # to check for NaN and infinity; None if that has failed
    norms: dict[str, Tensor] = field(default_factory=dict)
    signals: dict[tuple[int, Key], Tensor] = field(default_factory=dict)  # sums, by signal and its own key
    checksums: dict[str, Tensor] = field(default_factory=dict)  # by layer
    update_scale: Tensor | None = None  # the sum and the count of the factors of limit_updates
    steps: Mapping[Any, Tensor | list[float]] = field(default_factory=dict)  # of which the mean is wanted


class Pooled(NamedTuple):
    """The readings of all ranks, on the host."""

    sample: Sample  # without its signals
    signal_sums: dict[tuple[int, Key], list[float]]
    attention: StatsAccumulator
    differing_layers: list[str]  # the layers whose checksums differ between ranks
    steps: dict[Any, list[float]]  # the means over the ranks that have them


UNREAD: dict[Any, Entry] = {("unchecked",): Entry()}
"""The entries of a rank that could not read its numbers."""


def entries_of(readings: Readings, placement: Placement) -> dict[Any, Entry]:
    """Bring one rank's readings to the host. It waits for the device once, unless a weight is not finite."""
    totals = {name: t for name, t in readings.attention.totals.items() if t is not None}
    weights = readings.weights or {}
    numbers: list[Any] = [total_norm(weights) if weights else 0.0, readings.lr, *readings.losses.values]
    scales = {} if readings.update_scale is None else {("update_scale",): readings.update_scale}
    on_device = {key: values for key, values in readings.steps.items() if isinstance(values, Tensor)}
    named: list[dict[Any, Tensor]] = [
        totals,
        readings.norms,
        readings.signals,
        readings.checksums,
        scales,
        on_device,
    ]
    tensors = [*(t for one in named for t in one.values()), *(n for n in numbers if isinstance(n, Tensor))]
    fetched = iter(_fetch(tensors))
    found, norms, signals, checksums, scale_sums, steps = (
        {name: next(fetched) for name in one} for one in named
    )
    weight_norm, lr, *losses = (next(fetched)[0] if isinstance(n, Tensor) else n for n in numbers)
    readings.losses.values = losses  # so that none is fetched twice

    entries: dict[Any, Entry] = dict(UNREAD) if readings.weights is None else {}
    for layer in readings.attention.totals:
        if layer in found:
            cut = MAX_LOGIT * totals[layer].shape[1]
            sums, peaks = found[layer][:cut], found[layer][cut:]
            key = "layer", placement.stage(layer), layer, *placement.share(layer), len(peaks)
            entries[key] = _with_nans(sums, peaks)
        else:
            entries["miss", placement.stage(layer), layer, readings.attention.misses[layer]] = Entry()
    entries["loss",] = _loss_entry(losses, readings.losses.new)
    if lr is not None:
        entries["lr",] = _with_nans([], [float(lr)])
    if not math.isfinite(weight_norm):
        entries |= {("non_finite", name): Entry() for name in non_finite_names(weights)[:_NAMED_WEIGHTS]}
    entries |= {("norm", name): _with_nans([], norm) for name, norm in norms.items()}
    entries |= {("signal", *name): Entry(sums) for name, sums in signals.items()}
    entries |= {key: Entry(sums) for key, sums in scale_sums.items()}
    entries |= {("step", key): Entry([*steps.get(key, own), 1]) for key, own in readings.steps.items()}
    for layer, values in checksums.items():
        entries["checksum", layer, placement.share(layer)] = _with_nans([], [sum(values), -sum(values)])
    return entries


def pooled(step: int, entries: dict[Any, Entry]) -> Pooled:
    """Make the sample from entries that the ranks have pooled, or from one rank's own."""
    sample, differing_layers, non_finite = Sample(step, {}), [], []
    shares, misses, stages = defaultdict(list), dict[str, str](), dict[str, int]()
    norms, signals = {}, {}
    for (kind, *key), entry in entries.items():
        sums, peaks = _nans_back(entry)
        if kind == "layer":
            stages.setdefault(key[1], key[0])
            totals = torch.tensor([*sums, *peaks], dtype=torch.float32, device="cpu").view(-1, len(peaks))
            shares[key[1]].append((key[2], key[3], totals))
        elif kind == "miss":
            stages.setdefault(key[1], key[0])
            misses.setdefault(key[1], key[2])
        elif kind == "loss":
            sample = _with_loss(sample, sums)
        elif kind == "lr":
            sample = replace(sample, lr=peaks[0])
        elif kind == "update_scale" and sums[1]:
            sample = replace(sample, update_scale=sums[0] / sums[1])
        elif kind == "non_finite":
            non_finite.append(key[0])
        elif kind == "norm":
            norms[key[0]] = peaks[0]
        elif kind == "signal":
            signals[key[0], key[1]] = sums
        elif kind == "checksum" and peaks[0] > -peaks[1]:
            differing_layers.append(key[0])
    attention = StatsAccumulator()
    for layer in sorted(stages, key=stages.__getitem__):
        whole = misses.get(layer) or _side_by_side(sorted(shares[layer], key=lambda share: share[0]))
        attention.miss(layer, whole) if isinstance(whole, str) else attention.add(layer, whole)
    sample = replace(sample, layers=attention.stats(), spectral_norms=norms)
    if non_finite or UNREAD.keys().isdisjoint(entries):
        sample = replace(sample, non_finite_weights=tuple(non_finite))
    return Pooled(sample, signals, attention, differing_layers, step_means(entries))


def step_means(entries: dict[Any, Entry]) -> dict[Any, list[float]]:
    """Return ``Readings.steps``, from one rank's entries or from the pooled ones."""
    own = {key[1]: entry.sums for key, entry in entries.items() if key[0] == "step"}
    return {key: [value / ranks for value in values] for key, (*values, ranks) in own.items()}


def _loss_entry(losses: list[float], new: int) -> Entry:
    """Pack the sum and count of the ``new`` finite losses, a flag for a streak of NaN, and each step's."""
    finite = [loss for loss in losses[len(losses) - new :] if math.isfinite(loss)]
    streak = (
        new > 0
        and len(losses) >= NAN_STREAK_STEPS
        and not any(map(math.isfinite, losses[-NAN_STREAK_STEPS:]))
    )
    steps = ([math.nan] * _MAX_LOSSES + losses[-new - 1 :])[-_MAX_LOSSES:]  # from the last sampled step on
    values = [loss if math.isfinite(loss) else 0.0 for loss in steps]
    return Entry([sum(finite), len(finite), float(streak), *values, *map(float, map(math.isfinite, steps))])


def _with_loss(sample: Sample, sums: list[float]) -> Sample:
    total, count, streaks, *steps = sums
    pairs = zip(steps[:_MAX_LOSSES], steps[_MAX_LOSSES:], strict=True)
    noise = loss_noise([value / ranks for value, ranks in pairs if ranks])
    return replace(sample, loss=math.nan if streaks else total / count if count else None, loss_noise=noise)


def _side_by_side(shares: list[tuple[int, int, Tensor]]) -> Tensor | str:
    """Join the ranks' shares of a layer's heads. Returns its totals, or why there are none."""
    if [share[:2] for share in shares] != [(i, len(shares)) for i in range(len(shares))]:
        return "the ranks disagree about its heads, or those that hold some of them could not measure it"
    one, *others = parts = [totals for _, _, totals in shares]
    # Some plans gather q and k, so that every rank has all heads. Those of a blank model are alike anyway.
    alike = all(x.shape == one.shape and torch.allclose(x, one, rtol=1e-5, atol=0) for x in others)
    return one if alike and one[MAX_LOGIT].any() else torch.cat(parts, 1)


def _with_nans(sums: list[float], peaks: list[float]) -> Entry:
    """Make an entry that also counts the NaNs among the peaks, which an all-reduce's maximum may lose."""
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
