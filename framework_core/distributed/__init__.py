"""One program on many devices, with a process for each. `mpiexec` starts them."""

from framework_core.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    exchange,
    receive,
    reduce,
    reduce_scatter,
    send,
    start_all_reduce,
)
from framework_core.distributed.data_parallel import DataParallel
from framework_core.distributed.groups import Group, Pending
from framework_core.distributed.job import init, new_group, rank, world_size
from framework_core.distributed.sharding.annotations import from_local, shard_module, shard_tensor
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.placements import Partial, Replicate, Shard
from framework_core.distributed.sharding.tensor import ShardedTensor

__all__ = [
    "DataParallel",
    "Group",
    "Mesh",
    "Partial",
    "Pending",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "exchange",
    "from_local",
    "init",
    "new_group",
    "rank",
    "receive",
    "reduce",
    "reduce_scatter",
    "send",
    "shard_module",
    "shard_tensor",
    "start_all_reduce",
    "world_size",
]
