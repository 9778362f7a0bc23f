"""The mean gain of each layer norm."""

import torch
from torch import Tensor, nn

from stabilizer.distributed import local_shard
from stabilizer.module_names import module_names
from stabilizer.signals.signal import Key, Signal


class NormGain(Signal):
    names = ("norm_gain",)

    def sums(self) -> dict[Key, Tensor]:
        names, found = module_names(self.model), {}
        for module in self.model.modules():
            if isinstance(module, nn.LayerNorm) and module.weight is not None:
                gains = local_shard(module.weight).detach().float()
                found[names[id(module)],] = torch.stack([gains.sum(), torch.ones_like(gains).sum()])
        return found

    def values(self, sums: dict[Key, list[float]]) -> dict[str, dict[str, float]]:
        return {"norm_gain": {name: total / count for (name,), (total, count) in sums.items()}}
