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
from framework_core.distributed.groups import Group, Pending
from framework_core.distributed.job import init, new_group, rank, world_size

__all__ = [
    "Group",
    "Pending",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "exchange",
    "init",
    "new_group",
    "rank",
    "receive",
    "reduce",
    "reduce_scatter",
    "send",
    "start_all_reduce",
    "world_size",
]
