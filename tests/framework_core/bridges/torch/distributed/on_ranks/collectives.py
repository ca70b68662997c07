"""Every rank can compute every other's operands, and so the expected results, on the CPU."""

import functools
import itertools
import random
import time
from datetime import timedelta

import common
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from common import close
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
LARGE = 1 << 19  # more elements than any library buffers


def values(seed, *shape, dtype=torch.float32):
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def put(x, strided=False):
    """With `strided`, in every other element of a larger tensor."""
    if not strided:
        return x.to(common.device)
    return torch.stack([x, x], -1).to(common.device)[..., 0]


def place(group=None):
    return dist.get_rank(group), dist.get_world_size(group)


def check_all(group, dtype, count, root, how, strided, is_async):
    rank, size = place(group)
    terms = [values(n, size, count, dtype=dtype) for n in range(size)]
    total, own = functools.reduce(FOLDS[how], terms), terms[rank]

    def run(function, *arguments, **keywords):
        work = function(*arguments, group=group, async_op=is_async, **keywords)
        assert work.wait() if is_async else work is None

    def blank(*shape):
        return put(torch.ones(shape, dtype=dtype), strided)

    run(dist.all_reduce, x := put(own, strided), how)
    close(x, total)
    run(dist.reduce, x := put(own, strided), op=how, group_dst=root)
    close(x, total if rank == root else own)
    run(dist.broadcast, x := put(own, strided), group_src=root)
    close(x, terms[root])
    run(dist.all_gather_single, x := blank(size * size, count), put(own, strided))
    close(x, torch.cat(terms))
    run(dist.reduce_scatter_single, x := blank(count), put(own, strided), how)
    close(x, total[rank])
    run(dist.all_to_all_single, x := blank(size, count), put(own, strided))
    close(x, torch.stack(terms)[:, rank])

    rows = [put(row, strided) for row in own]
    run(dist.reduce_scatter, x := blank(count), rows, how)
    close(x, total[rank])
    run(dist.scatter, x := blank(count), rows if rank == root else None, group_src=root)
    close(x, terms[root][rank])
    run(dist.all_gather, gathered := [blank(count) for _ in terms], rows[0])
    run(dist.all_to_all, swapped := [blank(count) for _ in terms], rows)
    collected = [blank(count) for _ in terms] if rank == root else None
    run(dist.gather, rows[-1], collected, group_dst=root)
    for n, term in enumerate(terms):
        close(gathered[n], term[0])
        close(swapped[n], term[rank])
        if collected:
            close(collected[n], term[-1])


def every_collective():
    pick = random.Random(0).choice
    with common.on_its_path():
        for strided, is_async in itertools.product([False, True], repeat=2):
            check_all(
                None, torch.float32, 5, pick(range(place()[1])), ReduceOp.SUM, strided, is_async
            )
    dtypes = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
    for name, count in zip(dtypes, itertools.cycle([3, 0, 1, 70_001])):
        root, how = pick(range(place()[1])), pick(list(FOLDS))
        check_all(None, getattr(torch, name), count, root, how, False, pick([False, True]))


def other_reductions():
    rank, size = place()
    terms = [values(n, size, 7, dtype=torch.int32) * 3 - 5 for n in range(size)]
    for how, fold in BITWISE.items():
        dist.all_reduce(x := put(terms[rank]), how)
        close(x, total := functools.reduce(fold, terms))
        dist.reduce_scatter_single(part := x[0].clone(), put(terms[rank]), how)
        close(part, total[rank])
    dist.all_reduce(x := put(terms[rank]), ReduceOp.AVG)
    close(x, sum(terms).div(size, rounding_mode="trunc"))
    dist.reduce_scatter_single(part := put(torch.ones(7)), put(terms[rank].float()), ReduceOp.AVG)
    close(part, sum(terms)[rank] / size)
    dist.all_reduce(x := put(torch.full([2], 49152.0).half()), ReduceOp.AVG)
    assert x.tolist() == [49152] * 2
    dist.all_reduce(x := put(terms[rank].float()), dist._make_nccl_premul_sum(0.5))
    close(x, sum(terms) / 2)
    dist.all_reduce(x := put(torch.tensor([1.0, torch.nan if rank == 1 else 2])), ReduceOp.MAX)
    assert str(x.tolist()) == "[1.0, nan]"
    dist.all_reduce(x := put(torch.tensor([rank + 1j])))
    assert x.tolist() == [sum(range(size)) + size * 1j]
    dist.broadcast(x := put(torch.full([3], rank + 1.0).to(torch.float8_e4m3fn)), 1)
    assert x.cpu().float().tolist() == [2] * 3


def uneven_and_in_place():
    rank, size = place()
    counts = values(0, size, size, dtype=torch.int64)  # from the row's rank to the column's
    parts = [[values(9 * i + j, counts[i, j], 2) for j in range(size)] for i in range(size)]
    expected = torch.cat([row[rank] for row in parts])
    out, x = put(expected + 9), put(torch.cat(parts[rank]))
    dist.all_to_all_single(out, x, counts[:, rank].tolist(), counts[rank].tolist())
    close(out, expected)
    dist.all_gather(outs := [put(torch.ones(n)) for n in range(size)], put(values(rank, rank)))
    close(torch.cat(outs), torch.cat([values(n, n) for n in range(size)]))
    dist.reduce_scatter(out := put(torch.ones(rank)), [put(values(n, n)) for n in range(size)])
    close(out, values(rank, rank) * size)

    terms = [values(n, size, 3) for n in range(size)]
    for rows in (range(size), [0] * size):  # in place, and in an overlap that no library takes
        dist.all_gather_single(x := put(terms[rank]), x[rows[rank]][None])
        close(x, torch.stack([term[row] for term, row in zip(terms, rows, strict=True)]))
    dist.all_to_all_single(x := put(terms[rank]), x)
    close(x, torch.stack(terms)[:, rank])


def messages():
    rank, size = place()
    after, before = (rank + 1) % size, (rank - 1) % size
    with common.on_its_path():
        # Every rank sends first, and more than any buffer holds.
        sending = dist.isend(put(values(rank, LARGE)), after)
        dist.recv(x := put(torch.ones(LARGE), strided=True), before)
        sending.wait()
        close(x, values(before, LARGE))

        inboxes = [[put(torch.ones(n)) for n in (LARGE, 0, 3)] for _ in range(size)]
        batch = [dist.P2POp(dist.irecv, x, peer) for peer in range(size) for x in inboxes[peer]] + [
            dist.P2POp(dist.isend, put(values(rank * 9 + peer, n)), peer)
            for peer in range(size)
            for n in (LARGE, 0, 3)
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for peer, inbox in enumerate(inboxes):
            for x in inbox:
                close(x, values(peer * 9 + rank, len(x)))

    # A collective passes a message that waits, and the message has the value of its call.
    works = [dist.isend(put(values(5, LARGE)), 1, tag=4)] if rank == 0 else []
    dist.all_reduce(x := put(torch.ones(1)))
    assert x.item() == size
    if rank == 1:
        dist.recv(x := put(torch.ones(LARGE)), 0, tag=4)
        close(x, values(5, LARGE))
    assert all(work.wait() for work in works)


def subgroups():
    size = dist.get_world_size()
    pairs = [dist.new_group([n, (n + 1) % size]) for n in range(size)]
    alone, _ = dist.new_subgroups(1)
    for group in [*pairs[:3], alone]:
        if dist.get_rank(group) >= 0:
            check_all(group, torch.float32, 3, place(group)[1] - 1, ReduceOp.MAX, True, True)
            dist.barrier(group)
    dist.destroy_process_group(pairs[0])
    mesh = init_device_mesh(common.device.type, (size, 1))
    x = functional.all_reduce(put(torch.ones(2)), "sum", mesh.get_group(0))
    dist.all_reduce(x)
    assert x.tolist() == [size * size] * 2
    with pytest.raises(RuntimeError, match="with index is not supported"):
        init_device_mesh(f"{common.device.type}:0", (size,))


def asynchronous_work():
    rank, size = place()
    dist.all_reduce(put(torch.ones(1)))
    x, side = put(torch.ones(LARGE)), torch.Stream(common.device)
    if rank == 0:
        common.meet("started", range(size))
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        first = dist.all_reduce(x.mul_(2), async_op=True)
        second = dist.all_reduce(x, ReduceOp.SUM, async_op=True)
    halved = second.get_future().then(lambda future: future.value()[0] / 2)
    if rank != 0:  # nothing has waited for rank 0, which has not made its calls
        assert (put(torch.ones(2)) * 3).tolist() == [3, 3]
        assert not first.is_completed()
        with pytest.raises(dist.DistBackendError, match=r"not finished within 0\.01 s"):
            first.wait(timedelta(seconds=0.01))
        common.meet("started", range(size))
    assert set(halved.wait().tolist()) == {size * size}
    assert first.wait(timedelta(seconds=60))
    assert (first.is_completed(), first.is_success()) == (True, True)

    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"not finished within 0\.01 s"):
            dist.barrier(timeout=timedelta(seconds=0.01))
    common.meet("given up")
    if rank != 0:
        dist.barrier()

    tensors = [put(torch.ones(2)), put(torch.ones(3, dtype=torch.int64))]
    with dist._coalescing_manager(device=x.device, async_ops=True) as manager:
        dist.broadcast(x[:4].fill_(rank), 1)
        dist.broadcast(x[4:].fill_(rank), 0)
    manager.wait()
    assert x.sum().item() == 4
    summed = functional.all_reduce_coalesced(tensors, "sum", dist.group.WORLD)
    assert [each.tolist() for each in summed] == [[size] * 2, [size] * 3]


def host_tensors_and_objects():
    rank, size = place()
    dist.all_reduce(x := torch.ones(2))
    assert x.tolist() == [size] * 2
    dist.all_gather_object(names := [None] * size, f"rank {rank}")
    assert names == [f"rank {n}" for n in range(size)]
    dist.broadcast_object_list(items := [rank], 1, device=common.device)
    assert items == [1]
    dist.barrier()


def mistakes():
    rank, size = place()
    x = put(torch.ones(size * 2))
    for text, mistake in {
        "is not .* times": lambda: dist.all_gather_single(x, x),
        "one dtype": lambda: dist.reduce_scatter_single(x[:2].int(), x),
        "one is on cpu": lambda: dist.all_gather_single(x, torch.ones(2)),
        "cannot split": lambda: dist.all_to_all_single(x, x, [1] * size, [2] * size),
        "BAND does not take float32": lambda: dist.all_reduce(x, ReduceOp.BAND),
        "share memory": lambda: dist.all_reduce(x[0].expand(3)),
        "give its `src`": lambda: dist.recv(x),
        "has no rank 9": lambda: dist.broadcast(x, 9),
    }.items():
        with pytest.raises((ValueError, TypeError), match=text):
            mistake()
    dist.all_reduce(x)
    assert set(x.tolist()) == {size}
    assert x.device.index == rank % torch.accelerator.device_count()


def one_group_for_the_device():
    check_all(dist.new_group(backend="device_sdk"), torch.float32, 3, 0, ReduceOp.SUM, False, True)


def is_delayed():
    """Each all-reduce crosses the simulated link twice, at 2 ms each."""
    x, start = put(torch.ones(1)), time.monotonic()
    for _ in range(20):
        dist.all_reduce(x, ReduceOp.MAX)
    assert x.item() == 1
    assert time.monotonic() - start > 20 * 2 * 0.002
