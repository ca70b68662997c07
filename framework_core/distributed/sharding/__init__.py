"""Tensors that are spread over a mesh of ranks, and behave as one tensor.

A sharded tensor is a fake tensor with the layout of the whole. So views and autograd work on it
unchanged, and ops reach it behind autograd and autocast, where a program would otherwise run.
"""

from framework_core.distributed.sharding.annotations import from_local, shard_module, shard_tensor
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.placements import Partial, Replicate, Shard
from framework_core.distributed.sharding.tensor import ShardedTensor

__all__ = [
    "Mesh",
    "Partial",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "from_local",
    "shard_module",
    "shard_tensor",
]
