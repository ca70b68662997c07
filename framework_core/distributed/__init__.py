"""One program on many devices, with a process for each. `mpiexec` starts them."""

from framework_core.core import exports as _exports
from framework_core.distributed.collectives import all_gather as all_gather
from framework_core.distributed.collectives import all_reduce as all_reduce
from framework_core.distributed.collectives import all_to_all as all_to_all
from framework_core.distributed.collectives import barrier as barrier
from framework_core.distributed.collectives import broadcast as broadcast
from framework_core.distributed.collectives import exchange as exchange
from framework_core.distributed.collectives import receive as receive
from framework_core.distributed.collectives import reduce as reduce
from framework_core.distributed.collectives import reduce_scatter as reduce_scatter
from framework_core.distributed.collectives import send as send
from framework_core.distributed.collectives import start_all_reduce as start_all_reduce
from framework_core.distributed.data_parallel import DataParallel as DataParallel
from framework_core.distributed.groups import Group as Group
from framework_core.distributed.job import init as init
from framework_core.distributed.job import new_group as new_group
from framework_core.distributed.job import rank as rank
from framework_core.distributed.job import world_size as world_size
from framework_core.distributed.operations import Pending as Pending
from framework_core.distributed.sharding.annotations import from_local as from_local
from framework_core.distributed.sharding.annotations import shard_module as shard_module
from framework_core.distributed.sharding.annotations import shard_tensor as shard_tensor
from framework_core.distributed.sharding.mesh import Mesh as Mesh
from framework_core.distributed.sharding.placements import Partial as Partial
from framework_core.distributed.sharding.placements import Replicate as Replicate
from framework_core.distributed.sharding.placements import Shard as Shard
from framework_core.distributed.sharding.tensor import ShardedTensor as ShardedTensor

_exports.declare(globals())
