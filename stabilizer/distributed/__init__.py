"""Ranks, DTensors and sharding. The rest of the library asks here whether something is sharded."""

from .._torch import is_managed_by_fsdp, is_managed_by_fsdp1
from .dtensors import is_dtensor, local_shard, numbers_on, shard_numbers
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
)
from .sharding import (
    FlatStack,
    call_needs_other_ranks,
    flat_stack,
    is_flattened,
    is_sharded,
    own_values,
    reshard,
    zero_optimizer,
)

__all__ = [
    "Entry",
    "FlatStack",
    "KeyedAllReduce",
    "Placement",
    "all_gather_unique",
    "all_reduce_max",
    "barrier",
    "broadcast_first",
    "call_needs_other_ranks",
    "flat_stack",
    "is_distributed",
    "is_dtensor",
    "is_first_rank",
    "is_flattened",
    "is_managed_by_fsdp",
    "is_managed_by_fsdp1",
    "is_sharded",
    "local_shard",
    "numbers_on",
    "own_values",
    "raise_on_all_ranks",
    "reshard",
    "shard_numbers",
    "zero_optimizer",
]
