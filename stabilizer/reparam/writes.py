"""Weights that someone else writes between two steps of σReparam inside the optimizer.

Such a weight is taken as it is, and γ moves to its σ. A write through ``.data`` leaves no trace on the host,
so each weight's product with a vector is recorded after a step, and compared before the next one.

A step must not wait for the device, so the host may never learn what was found. The matrix then trains as a
plain one for a few steps, with γ following σ, while power iteration catches up with it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import version
from ..distributed import sum_over_shards
from .batch import GAMMA_MOMENTS, Batch
from .devices import reading_syncs

_MAX_ROUNDING = 3e-6  # A product that moves by less than this share has not changed.
_MAX_EDIT = 0.5  # One that moves by more is of another matrix altogether.
_PROBE_OFFSET = 3e-4  # Added to u, so that the product also shows rows where u is zero.
_CATCH_UP_STEPS = 8  # that a written matrix takes as a plain one
_ROUTINE_STEPS = 16  # Writes closer than this, as of a pruning mask, must not keep σReparam switched off.


class _Changes(NamedTuple):
    """What has happened to each matrix since it was recorded. All are [matrices, 1]."""

    written: Tensor
    replaced: Tensor
    growth: Tensor  # of uᵀŴv, which is that of σ if the write was small or only scaled the matrix


class WriteTracker:
    """What the weights of one batch were like when σReparam last left them. Use it `untracked`."""

    def __init__(self, batch: Batch) -> None:
        self._plain_steps_left = torch.zeros_like(batch.stored["scale"])
        self._steps_since_write = torch.full_like(self._plain_steps_left, _ROUTINE_STEPS)
        self.record(batch)

    def record(self, batch: Batch) -> None:
        """Remember the weights as they are, which the batch's state describes."""
        self._probe, self._scale = _probe(batch), batch.stored["scale"].clone()
        self._products = _local_products(batch, self._probe)
        self.record_versions(batch)

    def record_versions(self, batch: Batch) -> None:
        """Accept the writes that torch has counted so far."""
        self._versions = list(map(version, batch.weights))

    def record_chosen(self, batch: Batch, chosen: Sequence[bool]) -> None:
        """Remember the chosen weights as they are. A write to any other will still be found."""
        if not self.is_comparable(batch):
            return
        self._scale, probe = batch.stored["scale"].clone(), _probe(batch)
        for recorded, current in ((self._probe, probe), (self._products, _local_products(batch, probe))):
            views = batch.per_weight(recorded), batch.per_weight(current)
            for is_chosen, old, new in zip(chosen, *views, strict=True):
                if is_chosen:
                    old.copy_(new)
        weights = zip(chosen, batch.weights, self._versions, strict=True)
        self._versions = [version(weight) if is_chosen else old for is_chosen, weight, old in weights]

    def record_step(self, batch: Batch, is_updated: Tensor) -> None:
        """Remember the weights after a step, which counts for the matrices that it updated [matrices, 1]."""
        self._plain_steps_left.sub_(is_updated.to(self._plain_steps_left.dtype)).clamp_min_(0)
        self.record(batch)

    def has_recorded(self, batch: Batch) -> bool:
        """Return whether the batch's state is the one that was recorded. It waits for the device."""
        pairs = (self._probe, _probe(batch)), (self._scale, batch.stored["scale"])
        return all(torch.equal(old.to(new.device), new) for old, new in pairs)

    def is_comparable(self, batch: Batch) -> bool:
        """Return False once the model was moved or cast, which changes how its products round."""
        weight = batch.weights[0]
        return (self._products.device, self._products.dtype) == (weight.device, weight.dtype)

    def counted_writes(self, batch: Batch) -> list[bool]:
        """Return which weights torch has counted a write to. It misses those through ``.data``."""
        return [version(weight) != old for weight, old in zip(batch.weights, self._versions, strict=True)]

    def follow_writes(self, batch: Batch) -> Tensor:
        """Move the state to whatever was written. Return which matrices [matrices, 1] take a plain step."""
        changes = self._measure_changes(batch)
        if any(self.counted_writes(batch)) or (not reading_syncs(changes.written) and changes.written.any()):
            # The host knows, so σ can be found at once for the weights that have changed much.
            mismatched = batch.find_mismatched()
            batch.start(mismatched)
            self.record_chosen(batch, mismatched)
            changes = self._measure_changes(batch)
        return self._follow_on_device(batch, changes)

    def _measure_changes(self, batch: Batch) -> _Changes:
        v = batch.stored["v"]
        products = torch.stack([self._products, _local_products(batch, self._probe)]).to(v.dtype)
        old, new = products.nan_to_num_(0, 0, 0)  # Weights that stay NaN have not changed.
        moved = new - old
        sums = torch.stack([moved * moved, old * old, new * v, old * v], dim=1).sum(2)
        distance, size, sigma, sigma_before = sum_over_shards(sums, batch.shards).split(1, dim=1)
        return _Changes(
            written=distance > _MAX_ROUNDING**2 * size,
            replaced=distance > _MAX_EDIT**2 * size,
            growth=sigma / sigma_before,
        )

    def _follow_on_device(self, batch: Batch, changes: _Changes) -> Tensor:
        """Adjust σ and γ of the written matrices, without reading any value on the host."""
        stored, state = batch.stored, batch.state
        written, replaced, growth = changes
        is_rare = self._steps_since_write >= _ROUTINE_STEPS
        self._plain_steps_left.masked_fill_(replaced | (written & is_rare), _CATCH_UP_STEPS)
        self._steps_since_write.add_(1).masked_fill_(written, 0)
        state.sigma.mul_(torch.where(written & ~replaced, growth.abs().nan_to_num_(1, 1), 1))
        stored["scale"].masked_fill_(replaced, 1)
        for name in GAMMA_MOMENTS:
            stored[name].masked_fill_(replaced, 0)
        torch.where(written, stored["scale"] * state.divisor(), state.gamma, out=state.gamma)
        return self._plain_steps_left > 0


def _probe(batch: Batch) -> Tensor:
    """Return the vectors [matrices, padded rows] whose products with the weights are recorded."""
    probe: Tensor = batch.stored["u"] + _PROBE_OFFSET
    return probe


def _local_products(batch: Batch, probe: Tensor) -> Tensor:
    """Return this rank's share of Ŵᵀ·probe [matrices, padded columns], in Ŵ's dtype to spare a copy."""
    return batch.local_products(probe.to(batch.weights[0].dtype))
