"""Match the places where compiled code calls a kernel to the layers of the model, by their queries."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..records import AttentionCall

# The least cosine between a site's queries and a layer's. It is low, as the two runs drop out differently.
_MIN_SIMILARITY = 0.5


class Layer(NamedTuple):
    """One attention call of a module."""

    module: nn.Module
    calls: int  # that the module made before this one


class QuerySample(NamedTuple):
    """Enough of an attention call to know it again. The default stands for a call that cannot be read."""

    shape: tuple[int, ...] = ()
    values: Tensor | None = None

    @staticmethod
    def of(call: AttentionCall) -> "QuerySample":
        """Copy a corner of the call's queries."""
        values = None if call.query is None else call.query[:4, :, :16, :8].float().flatten().clone()
        return QuerySample(call.shape, values)

    def similarity(self, other: "QuerySample") -> float:
        """Return the cosine between two samples, or 0 if they cannot be compared."""
        if self.values is None or other.values is None or self.shape != other.shape:
            return 0.0
        cosine = torch.cosine_similarity(self.values, other.values.to(self.values.device), dim=0)
        return float(cosine.nan_to_num())


@dataclass
class KnownSites:
    """What is known of one compiled function, in one place of the model."""

    # Each site's layer and whether that is self-attention. None for a site that is not the model's.
    sites: dict[Any, tuple[Layer, bool] | None] = field(default_factory=dict)
    codes: dict[int, Any] = field(default_factory=dict)  # kept alive, since sites hold their ids
    replayed: bool = False  # a replay has been tried
    has_layer_without_site: bool = False
    exchanges: bool = False  # tensors with other ranks, which may or may not be parts of sequences
    calls_no_module: bool = False  # though it holds a model, as a moving average's update does
    failure: str | None = None  # why no replay is possible


def match_sites(sites: list[QuerySample], layers: list[QuerySample]) -> dict[int, int]:
    """Return each site's layer, by position. Inductor keeps the order of calls that depend on each other."""
    in_order = (site.similarity(layer) > _MIN_SIMILARITY for site, layer in zip(sites, layers, strict=True))
    if len(sites) == len(layers) and all(in_order):
        return dict(enumerate(range(len(sites))))
    pairs: dict[int, int] = {}
    scores = [
        (site.similarity(layer), i, j) for i, site in enumerate(sites) for j, layer in enumerate(layers)
    ]
    for similarity, i, j in sorted(scores, key=lambda score: -score[0]):
        if similarity > _MIN_SIMILARITY and i not in pairs and j not in pairs.values():
            pairs[i] = j
    # A copy of the model, as in DPO or under a moving average, has the same queries only for now.
    doubtful = {j for similarity, i, j in scores if similarity > _MIN_SIMILARITY and i not in pairs}
    return {i: j for i, j in pairs.items() if j not in doubtful}
