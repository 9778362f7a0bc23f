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
from .power_iteration import left_product, syncs
from .rescaling import Batch, per_weight
from .state import divisor

_ROUNDING = 3e-6  # A product that moves by less than this share has not changed.
_REPLACED = 0.5  # One that moves by more is of another matrix altogether.
_OFFSET = 3e-4  # Added to u, so that the product also shows rows where u is zero.
_CATCH_UP = 8  # steps
_ROUTINE = 16  # Writes this many steps apart, as of a pruning mask, must not keep σReparam switched off.


class _Changes(NamedTuple):
    """One row for each matrix."""

    written: Tensor
    replaced: Tensor
    growth: Tensor  # of uᵀŴv, which is that of σ if the write was small or only scaled the matrix


class WriteTracker:
    """What the weights of one batch were like when σReparam last left them. Use it `untracked`."""

    def __init__(self, batch: Batch) -> None:
        self._plain_steps = torch.zeros_like(batch.state["scale"])  # that each matrix has yet to take
        self._quiet_steps = torch.full_like(self._plain_steps, _ROUTINE)  # since its last write
        self.record(batch)

    def record(self, batch: Batch) -> None:
        """Remember the weights as they are, which the batch's state describes."""
        self._probe, self._scale = batch.state["u"] + _OFFSET, batch.state["scale"].clone()
        self._products = _products(batch, self._probe)
        self.versions = list(map(version, batch.weights))

    def record_only(self, batch: Batch, chosen: Sequence[bool]) -> None:
        """As `record` for the chosen weights. A write to any other will still be found."""
        if not self.is_comparable(batch):
            return
        self._scale, probe = batch.state["scale"].clone(), batch.state["u"] + _OFFSET
        for old, new in ((self._probe, probe), (self._products, _products(batch, probe))):
            rows = per_weight(old, batch.shapes), per_weight(new, batch.shapes)
            for wanted, ours, theirs in zip(chosen, *rows, strict=True):
                if wanted:
                    ours.copy_(theirs)
        found = zip(chosen, batch.weights, self.versions, strict=True)
        self.versions = [version(weight) if wanted else old for wanted, weight, old in found]

    def describes(self, batch: Batch) -> bool:
        """Whether the batch's state is the one that was recorded. Waits for the device."""
        now = batch.state["u"] + _OFFSET, batch.state["scale"]
        pairs = zip((self._probe, self._scale), now, strict=True)
        return all(torch.equal(old.to(new.device), new) for old, new in pairs)

    def counted_writes(self, batch: Batch) -> list[bool]:
        """Which weights torch has counted a write to. It misses those through ``.data``."""
        return [version(weight) != old for weight, old in zip(batch.weights, self.versions, strict=True)]

    def follow(self, batch: Batch) -> Tensor:
        """Move the state to whatever was written. Returns which matrices [matrices, 1] take a plain step."""
        changes = self._changes(batch)
        if any(self.counted_writes(batch)) or (not syncs(changes.written) and changes.written.any()):
            # The host knows, so σ can be found at once for the weights that have changed much.
            batch.start(misfits := batch.misfits())
            self.record_only(batch, misfits)
            changes = self._changes(batch)
        return self._follow_on_device(batch, changes)

    def after_step(self, batch: Batch) -> None:
        self._plain_steps.sub_(batch.live.to(self._plain_steps.dtype)).clamp_min_(0)
        self.record(batch)

    def is_comparable(self, batch: Batch) -> bool:
        """False once the model was moved or cast, which changes how its products round."""
        weight = batch.weights[0]
        return (self._products.device, self._products.dtype) == (weight.device, weight.dtype)

    def _changes(self, batch: Batch) -> _Changes:
        v = batch.state["v"]
        # Weights that stay NaN have not changed.
        old, new = (
            torch.stack([self._products, _products(batch, self._probe)]).to(v.dtype).nan_to_num_(0, 0, 0)
        )
        moved = new - old
        sums = torch.stack([moved * moved, old * old, new * v, old * v], dim=1).sum(2)
        distance, size, sigma, sigma_before = sum_over_shards(sums, batch.parts).split(1, dim=1)
        return _Changes(distance > _ROUNDING**2 * size, distance > _REPLACED**2 * size, sigma / sigma_before)

    def _follow_on_device(self, batch: Batch, changes: _Changes) -> Tensor:
        state, (written, replaced, growth) = batch.state, changes
        self._plain_steps.masked_fill_(replaced | (written & (self._quiet_steps >= _ROUTINE)), _CATCH_UP)
        self._quiet_steps.add_(1).masked_fill_(written, 0)
        state["sigma"].mul_(torch.where(written & ~replaced, growth.abs().nan_to_num_(1, 1), 1))
        for name, start in (("scale", 1), ("step", 0), ("exp_avg", 0), ("exp_avg_sq", 0)):
            state[name].masked_fill_(replaced, start)
        gamma = state["scale"] * divisor(state["sigma"], state["floor"])
        torch.where(written, gamma, state["gamma"], out=state["gamma"])
        return self._plain_steps > 0


def _products(batch: Batch, probe: Tensor) -> Tensor:
    """This rank's share of Ŵᵀ·probe [matrices, padded columns], in the weights' dtype to spare a copy."""
    probe = probe.to(batch.weights[0].dtype)
    products = torch.zeros_like(batch.state["v"], dtype=probe.dtype)
    rows = per_weight(probe, batch.shapes, -2), per_weight(products, batch.shapes, -1)
    for part, left, out in zip(batch.parts, *rows, strict=True):
        matrix = part.matrix().to(probe.dtype)
        if part.groups:
            own = out[part.experts] if out.ndim > 1 else out
            own[..., part.columns] = (part.local_entries(left, part.rows).unsqueeze(-2) @ matrix).squeeze(-2)
        else:
            left_product(matrix, left, out=out)
    return products
