"""Which of a model's layers and heads this rank holds.

Under tensor parallelism, the weights of an attention layer are DTensors that are split along a dimension of
their mesh which is not FSDP's. The rank's place along it says which *share* of the heads it has. In a
pipeline, the stages that the user hands over say where the layers belong.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from .._torch import is_managed_by_fsdp
from ..module_names import Stages, all_names
from ..patterns import Patterns, matches, select
from .dtensors import is_dtensor
from .ranks import all_gather_unique, communicate_beside
from .sharding import is_zero3_parameter, reshard

_DATA_PARALLEL = ("dp", "fsdp", "data")  # how the names of such mesh dimensions begin


class Share(NamedTuple):
    number: int = 0
    of: int = 1


class Placement:
    """Where this rank's layers and heads lie. ``model`` is a module, or its ``PipelineStage`` objects."""

    def __init__(self, model: Any, tensor_parallel: Any) -> None:
        stages = list(model) if isinstance(model, list | tuple) else [model]
        if stages and all(hasattr(stage, "stage_index") and hasattr(stage, "submod") for stage in stages):
            communicate_beside(stages[0].submod)
            self.model: nn.Module = _joined(stages)
        elif isinstance(model, list | tuple):
            raise TypeError(
                "Pass one torch.nn.Module, or this rank's PipelineStage objects, not their modules."
            )
        else:
            self.model, stages = model, []
        names = all_names(self.model)[0]
        communicate_beside(self.model)
        self.has_loss = not stages or any(stage.is_last for stage in stages)
        self.is_pipeline = bool(stages)
        self.is_split = bool(stages) or tensor_parallel is not None
        self.has_plain_shards = tensor_parallel is not None and not any(
            map(is_dtensor, self.model.parameters())
        )
        self._stages = {names[id(part)]: one.stage_index for one in stages for part in one.submod.modules()}
        self._given = None if tensor_parallel is None else _share_in(tensor_parallel)
        self._matrices: list[tuple[str, Share, Tensor | None]] | None = None
        self._near: dict[str, list[tuple[Share, Tensor | None]]] = {}

    def own_patterns(self, include: Patterns, exclude: Patterns) -> tuple[Patterns, Patterns]:
        """Drop the patterns for other ranks' stages. A mistyped one fails now, on every rank."""
        names, aliases = all_names(self.model)
        if not self._stages or (include is None and exclude is None):
            select(names.values(), include, exclude, aliases=aliases)
            return include, exclude
        select(all_gather_unique(list(names.values())), include, exclude)

        def own(patterns: Patterns) -> Patterns:
            listed = [patterns] if isinstance(patterns, str) else patterns
            return None if listed is None else [p for p in listed if matches(p, *names.values())]

        return own(include), own(exclude)

    def inspect_sharding(self) -> None:
        """Note how each matrix is split. Call it outside a forward pass, in which FSDP hides its mesh."""
        if self._matrices is None:
            reshard(self.model)
            names = all_names(self.model)[0]
            self._matrices = [
                (names[id(module)], _share_of(weight, module), weight if _is_plain(weight, module) else None)
                for module in self.model.modules()
                for weight in module.parameters(recurse=False)
                if not nn.parameter.is_lazy(weight) and weight.ndim == 2
            ]

    def stage(self, layer: str) -> int:
        return self._stages.get(layer.partition("/")[0], 0)

    def share(self, layer: str) -> Share:
        return self._given or next((share for share, _ in self._around(layer) if share.of > 1), Share())

    def weight_checksum(self, layer: str) -> Tensor | None:
        """Return a few of a layer's weights, which every rank with the same share should have alike."""
        weight = next((weight for _, weight in self._around(layer)), None)
        return None if weight is None else weight.detach()[0, :8].float()

    def _around(self, layer: str) -> list[tuple[Share, Tensor | None]]:
        """Return the matrices of the nearest module that has any."""
        name = layer.partition("/")[0]
        if name not in self._near:
            inside = [
                one[1:] for one in self._matrices or () if not name or f"{one[0]}.".startswith(f"{name}.")
            ]
            self._near[name] = inside if inside or not name else self._around(name.rpartition(".")[0])
        return self._near[name]


def _joined(stages: Sequence[Any]) -> Stages:
    """Make one module of the stages. Those that each number their layers from 0 get a prefix."""
    model = Stages({f"stage{stage.stage_index}": stage.submod for stage in stages})
    own = [
        (name, stage.stage_index)
        for stage in stages
        for module, name in zip(stage.submod.modules(), all_names(stage.submod)[0].values(), strict=True)
        if next(module.parameters(recurse=False), None) is not None
    ]
    everywhere = all_gather_unique(own)
    model.prefixed = len({name for name, _ in everywhere}) < len(set(everywhere))
    return model


def _share_in(group: Any) -> Share:
    if isinstance(group, dist.ProcessGroup):
        return Share(group.rank(), group.size())
    if getattr(group, "ndim", None) == 1 and hasattr(group, "get_local_rank"):
        return Share(group.get_local_rank(), group.size())
    raise TypeError(
        f"tensor_parallel must be a process group or a one-dimensional DeviceMesh, got {group!r}."
    )


def _share_of(weight: Any, module: nn.Module) -> Share:
    if not is_dtensor(weight):
        return Share()
    mesh, share = weight.device_mesh, Share()
    split = [i for i, place in enumerate(weight.placements) if not place.is_replicate()]
    for i in split[is_managed_by_fsdp(module) :]:  # FSDP's dimension comes first
        if not (mesh.mesh_dim_names and mesh.mesh_dim_names[i].lower().startswith(_DATA_PARALLEL)):
            share = Share(share.number * mesh.size(i) + mesh.get_local_rank(i), share.of * mesh.size(i))
    return share


def _is_plain(weight: Tensor, module: nn.Module) -> bool:
    sharded = is_dtensor(weight) or is_managed_by_fsdp(module) or is_zero3_parameter(weight)
    return not sharded and type(weight) is nn.Parameter and weight.numel() > 0 and not weight.is_meta
