"""Run by each rank: every collective against NumPy. Prints the path that they took."""

import functools
import sys

import numpy as np
from numpy.testing import assert_array_equal

import framework_core as fc
from device_sdk import dtypes
from framework_core import distributed

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def values_of(rank, dtype, shape):
    """Floats are small integers, which reduce exactly in any order. Integers wrap."""
    random = np.random.default_rng([rank, *shape])
    if dtype in dtypes.INTEGERS:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    values = np.array(
        random.integers(-3, 4, shape) if dtype.kind != "b" else random.random(shape) < 0.5
    )
    if dtype in dtypes.COMPLEX:
        values = np.array(values + 1j * random.integers(-3, 4, shape))
    values = values.astype(dtype)
    if dtype in dtypes.FLOATS and values.size > 2:
        values.flat[rank % values.size] = np.nan
    return values


def same(tensor, expected):
    expected = np.asarray(expected)
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    assert_array_equal(dtypes.widen(tensor.numpy()), dtypes.widen(expected))


def dense(values):
    return fc.asarray(values.copy())


def offset(values):
    padded = np.concatenate([np.zeros(1, values.dtype), values.reshape(-1)])
    return fc.reshape(fc.asarray(padded)[1:], values.shape)


def strided(values):
    return fc.asarray(np.stack([values, values], axis=-1))[..., 1]


def check(group, dtype, shape, tensor=dense, ops=UFUNCS):
    size, rank, last = group.size, group.rank, group.size - 1
    parts = [values_of(each, dtype, shape) for each in group.ranks]
    rows = [values_of(each, dtype, (size, *shape)) for each in group.ranks]
    for op in ("sum", "prod") if dtype in dtypes.COMPLEX else ops:
        with np.errstate(all="ignore"):
            total, totals = (functools.reduce(UFUNCS[op], each) for each in (parts, rows))
        distributed.all_reduce(x := tensor(parts[rank]), op, group=group)
        same(x, total)
        distributed.start_all_reduce(x := tensor(parts[rank]), op, group=group).wait()
        same(x, total)
        distributed.reduce(x := tensor(parts[rank]), last, op, group=group)
        same(x, total if rank == last else parts[rank])
        same(distributed.reduce_scatter(x := tensor(rows[rank]), op, group=group), totals[rank])
        same(x, rows[rank])
    distributed.broadcast(x := tensor(parts[rank]), last, group=group)
    same(x, parts[last])
    same(distributed.all_gather(tensor(parts[rank]), group=group), np.stack(parts))
    same(distributed.all_to_all(tensor(rows[rank]), group=group), np.stack(rows)[:, rank])
    after, before = (rank + 1) % size, (rank - 1) % size
    x = tensor(parts[rank])
    distributed.exchange({after: tensor(parts[rank])}, {before: x}, group=group)
    same(x, parts[before])
    if size > 1 and rank == 0:
        distributed.send(tensor(parts[0]), last, group=group)
    elif size > 1 and rank == last:
        distributed.receive(x, 0, group=group)
        same(x, parts[0])


def several_pending():
    """They stay in order with each other, with a blocking call, and with the ops around them."""
    size, rank = distributed.world_size(), distributed.rank()
    tensors = [fc.asarray(np.full(50_000, n + rank, np.float32)) * 2 for n in range(4)]
    started = [distributed.start_all_reduce(x) for x in tensors]
    distributed.all_reduce(count := fc.asarray(1))
    for pending in reversed(started):
        pending.wait()
    assert int(count) == size
    for n, x in enumerate(tensors):
        same(x + 1, np.full(50_000, 2 * sum(range(n, n + size)) + 1, np.float32))


def main(plugin, depth):
    device = distributed.init(plugin, timeout=120)
    size, whole = distributed.world_size(), depth == "whole"
    world = distributed.new_group(range(size))
    for dtype in dtypes.ALL:
        check(world, dtype, (5,), ops=UFUNCS if whole else ["sum"])
    for shape in ((), (0,), (2, 0), (20_011,)):
        check(world, dtypes.float32, shape, ops=["max"])
    for tensor in (offset, strided):
        for dtype in (dtypes.float32, *[dtypes.bool_, dtypes.bfloat16, dtypes.COMPLEX[0]] * whole):
            check(world, dtype, (2, 3), tensor, ["sum"])
    if size > 1:
        from framework_core.distributed import channel

        channel.PIECE_BYTES = 50_000
        check(world, dtypes.int32, (40_003,), ops=["sum"])
    for ranks in (range(size - 1, -1, -2), range(min(size, 2))[::-1]):
        if (group := distributed.new_group(ranks)).rank >= 0:
            check(group, dtypes.int64, (3,), ops=["min"])
    several_pending()
    distributed.barrier()
    assert device.fallback_counts() == {}
    if distributed.rank() == 0:
        print("plugin" if world._history else "staged" if size > 1 else "alone")


if __name__ == "__main__":
    main(*sys.argv[1:])
