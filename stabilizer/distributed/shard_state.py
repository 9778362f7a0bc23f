"""A state's DTensors as plain shards that can be copied and saved, and back."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from .._torch import tree_map
from .dtensors import is_dtensor, local_shard

State = dict[str, Any]


@dataclass(frozen=True)
class _Layout:
    """All of a DTensor but its values."""

    mesh: Any
    placements: Any
    shape: Any
    stride: Any

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def dtensor_of(self, shard: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(shard, self.mesh, self.placements, shape=self.shape, stride=self.stride)


def with_local_shards(state: State) -> State:
    """Replace each DTensor by this rank's shard and its layout. No tensor is copied."""

    def split(x: Any) -> Any:
        if not is_dtensor(x):
            return x
        return {"shard": local_shard(x), "layout": _Layout(x.device_mesh, x.placements, x.shape, x.stride())}

    plain: State = tree_map(split, state)
    return plain


def with_dtensors(state: State) -> State:
    """Undo `with_local_shards`."""

    def join(x: Any) -> Any:
        return x["layout"].dtensor_of(x["shard"]) if _is_shard(x) else x

    joined: State = tree_map(join, state, is_leaf=_is_shard)
    return joined


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("layout"), _Layout)
