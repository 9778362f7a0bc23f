"""One sampled step's numbers, brought to the host in one transfer and pooled across ranks."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from .measuring import Tally


@dataclass
class Readings:
    """What one rank holds for a sample."""

    tally: Tally
    loss_sum: Tensor | float = 0.0
    loss_count: int = 0
    lr: Tensor | float | None = None
    norms: dict[str, Tensor] = field(default_factory=dict)

    def to_host(self) -> "Readings":
        """The same readings on the CPU."""
        totals = {name: t for name, t in self.tally.totals.items() if t is not None}
        numbers = [self.loss_sum, self.lr]
        tensors = [*totals.values(), *self.norms.values(), *(n for n in numbers if isinstance(n, Tensor))]
        fetched = iter(_fetch(tensors))
        tally = Tally()
        tally.totals = self.tally.totals | {name: next(fetched) for name in totals}
        tally.misses = self.tally.misses
        norms = {name: next(fetched) for name in self.norms}
        loss_sum, lr = (float(next(fetched)) if isinstance(n, Tensor) else n for n in numbers)
        return Readings(tally, loss_sum or 0.0, self.loss_count, lr, norms)


def pool(own: Readings) -> Readings:
    """The readings of all ranks together, alike on each. Every rank must call it, whatever it saw."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return own
    # As objects, because ranks may have run different layers: two collectives, whatever their number.
    parts: list[Readings] = [own] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    pooled = Readings(Tally(), lr=parts[0].lr)
    for part in parts:
        pooled.loss_sum += part.loss_sum
        pooled.loss_count += part.loss_count
        pooled.norms = part.norms | pooled.norms
        for layer, totals in part.tally.totals.items():
            if totals is None:
                pooled.tally.miss(layer, part.tally.misses[layer])
            else:
                pooled.tally.add(layer, totals)
    return pooled


def _fetch(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    device = tensors[0].device
    flat = torch.cat([tensor.detach().flatten().to(device, torch.float32) for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).clone() for part, tensor in zip(parts, tensors, strict=True)]
