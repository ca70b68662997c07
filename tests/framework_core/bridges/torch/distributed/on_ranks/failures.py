"""After a sound all-reduce, the last rank goes wrong. The others go on."""

import os
import signal
import time

import common
import pytest
import torch
import torch.distributed as dist


def with_fault(fault, group=None):
    dist.all_reduce(x := torch.ones(6, device=common.device), group=group)
    assert x[0].item() == dist.get_world_size(group)
    common.meet("sound", dist.get_process_group_ranks(group))
    if dist.get_rank() == dist.get_world_size() - 1:
        fault(x)
    else:
        dist.all_reduce(x, dist.ReduceOp.MAX, group=group)
    print("got", x.tolist())


def dies():
    with_fault(lambda x: os.kill(os.getpid(), signal.SIGKILL))


def raises():
    with_fault(lambda x: {}["key"])


def hangs():
    with_fault(lambda x: time.sleep(1000))


def freezes():
    with_fault(lambda x: os.kill(os.getpid(), signal.SIGSTOP))


def calls_another():
    with_fault(lambda x: dist.broadcast(x, 0))


def reduces_otherwise():
    with_fault(lambda x: dist.all_reduce(x, dist.ReduceOp.MIN))


def calls_a_barrier():
    with_fault(lambda x: dist.barrier())


def dies_in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        with_fault(lambda x: os._exit(1), group)
    dist.barrier()


def never_starts():
    if dist.get_rank() < dist.get_world_size() - 1:
        dist.all_reduce(torch.ones(6, device=common.device))
    time.sleep(1000)


def sends_too_much():
    x = torch.ones(6 + dist.get_rank(), device=common.device)
    dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)
    print("got", x.tolist())
    dist.barrier()


def is_not_waited_for():
    """The program never looks at the result, and must not seem to have succeeded."""
    dist.all_reduce(x := torch.ones(6, device=common.device))
    dist.all_reduce(x[: 3 + dist.get_rank()], async_op=True)


def is_caught():
    """A program that destroys the failed group may make another."""
    store = dist.distributed_c10d._get_default_store()
    rank, size = dist.get_rank(), dist.get_world_size()
    x = torch.ones(6 + rank, device=common.device)
    with pytest.raises(RuntimeError, match="the ranks disagree"):  # noqa: PT012
        dist.all_reduce(x)
        x.tolist()
    with pytest.raises(dist.DistBackendError, match="disagree about call 1"):
        dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(store=store, rank=rank, world_size=size)
    dist.all_reduce(x := torch.ones(2, device=common.device))
    assert x.tolist() == [size] * 2


def leaves_a_receive_open():
    x = torch.ones(2, device=common.device)
    if dist.get_rank() == 0:
        dist.recv(x, 1)
        dist.irecv(x.clone(), 1)
    else:
        dist.isend(x * 2, 0)
    assert x.tolist() == [2 - dist.get_rank()] * 2
