"""Ranks, DTensors and sharding. The rest of the library asks here whether something is sharded."""

from .._torch import is_managed_by_fsdp, is_managed_by_fsdp1
from .dtensors import is_dtensor, local_gradient, local_shard, numbers_on, shard_numbers
from .matrices import Matrix, MatrixShard, ShardedMatrix, sum_over_shards
from .mesh import any_on_mesh, broadcast_on_mesh, gather_corner
from .placement import Placement
from .ranks import (
    Entry,
    KeyedAllReduce,
    all_gather_unique,
    all_reduce_max,
    barrier,
    broadcast_first,
    is_distributed,
    is_first_rank,
    raise_on_all_ranks,
    rank,
    sum_over_ranks,
    world_size,
)
from .shard_state import with_dtensors, with_local_shards
from .sharding import (
    FlatStack,
    call_needs_other_ranks,
    flat_stack,
    fsdp1_shard_counts,
    is_flattened,
    is_sharded,
    own_values,
    reshard,
    shard_count,
    zero_optimizer,
)

__all__ = [
    "Entry",
    "FlatStack",
    "KeyedAllReduce",
    "Matrix",
    "MatrixShard",
    "Placement",
    "ShardedMatrix",
    "all_gather_unique",
    "all_reduce_max",
    "any_on_mesh",
    "barrier",
    "broadcast_first",
    "broadcast_on_mesh",
    "call_needs_other_ranks",
    "flat_stack",
    "fsdp1_shard_counts",
    "gather_corner",
    "is_distributed",
    "is_dtensor",
    "is_first_rank",
    "is_flattened",
    "is_managed_by_fsdp",
    "is_managed_by_fsdp1",
    "is_sharded",
    "local_gradient",
    "local_shard",
    "numbers_on",
    "own_values",
    "raise_on_all_ranks",
    "rank",
    "reshard",
    "shard_count",
    "shard_numbers",
    "sum_over_ranks",
    "sum_over_shards",
    "with_dtensors",
    "with_local_shards",
    "world_size",
    "zero_optimizer",
]
