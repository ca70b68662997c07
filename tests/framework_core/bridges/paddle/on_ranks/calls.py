"""Each call of `paddle.distributed`, against NumPy."""

import numpy as np
import pytest
from ranks import DEVICE, RANK, SIZE, dist, equal, paddle

from device_sdk import profiler

AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE
OPS = {"SUM": np.sum, "MAX": np.max, "MIN": np.min, "PROD": np.prod, "AVG": np.mean}


def everyones(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).integers(-3, 4, (SIZE, *shape)).astype(dtype)


def reductions():
    for dtype in ("float32", "float16", "int32", "int64"):
        for name, reduce in OPS.items():
            if name == "AVG" and dtype != "float32":
                continue
            op, every = getattr(dist.ReduceOp, name), everyones(1, SIZE, 5, dtype=dtype)
            every *= SIZE if name == "AVG" else 1
            total, x, y = reduce(every, 0), *(paddle.to_tensor(every[RANK]) for _ in "xy")
            dist.all_reduce(x, op)
            dist.reduce(y, 1, op)
            part = paddle.empty([5], dtype)
            dist.reduce_scatter(part, [*map(paddle.to_tensor, every[RANK])], op)
            for actual, expected in ((x, total), (part, total[RANK]), (y, total))[
                : 2 + (RANK == 1)
            ]:
                assert actual.place.is_custom_place()
                np.testing.assert_allclose(actual.numpy(), expected, 1e-6, 1e-6, err_msg=name)
    x = paddle.full([3], RANK + 1, "bfloat16")
    dist.all_reduce(x, sync_op=False).wait()
    equal(x.astype("float32"), [SIZE * (SIZE + 1) / 2] * 3)


def movements():
    for dtype in ("float32", "int64", "uint8", "bool"):
        every = everyones(2, SIZE, 3, dtype=dtype)
        own, parts = paddle.to_tensor(every[RANK]), [*map(paddle.to_tensor, every[RANK])]
        dist.all_gather(gathered := [], own)
        equal(paddle.stack(gathered), every)
        dist.alltoall(swapped := [], parts)
        equal(paddle.stack(swapped), every[:, RANK])
        dist.scatter(part := paddle.empty([3], dtype), parts, src=1)
        equal(part, every[1, RANK])
        dist.gather(own, gathered := [], dst=1)
        if RANK == 1:
            equal(paddle.stack(gathered), every)
        dist.broadcast(own, SIZE - 1)
        equal(own, every[-1])
    dist.all_gather_object(objects := [], {"rank": "x" * RANK})
    assert objects == [{"rank": "x" * rank} for rank in range(SIZE)]

    # Rank 0's parts are equal, and the others' are not. Some are empty.
    counts = np.array([[1 if not a * b else (a + b) % 3 for b in range(SIZE)] for a in range(SIZE)])
    x = paddle.to_tensor(np.repeat(10.0 * RANK + np.arange(SIZE), counts[RANK]).astype("f4"))
    y = paddle.empty([int(counts[:, RANK].sum())])
    dist.alltoall_single(y, x, counts[RANK].tolist(), counts[:, RANK].tolist())
    equal(y, np.repeat(10.0 * np.arange(SIZE) + RANK, counts[:, RANK]))


def kernels_of_a_program():
    ops, every = paddle._C_ops, everyones(3, SIZE, 2)

    @paddle.jit.to_static(full_graph=True)
    def program(x):
        moved = ops.broadcast(x, 0, 1), ops.all_gather(x, 0, SIZE), ops.all_to_all(x, 0)
        return *moved, ops.reduce_scatter(x, 0, SIZE), ops.reduce(x, 0, 1, 1)

    expected = every[1], every.reshape(-1, 2), every[:, RANK], every.sum(0)[RANK : RANK + 1]
    for actual, wanted in zip(
        program(paddle.to_tensor(every[RANK])),
        (*expected, every.max(0))[: 4 + (RANK == 1)],
        strict=False,
    ):
        equal(actual, wanted)


def messages():
    """Larger than any buffer, so a ring finishes only if a batch makes progress as a whole."""
    sent = [paddle.full([n], float(RANK)) for n in (3 << 20, 5)]
    received = [paddle.empty(x.shape) for x in sent]
    batch = [dist.P2POp(dist.isend, x, AFTER) for x in sent]
    for task in dist.batch_isend_irecv(
        batch + [dist.P2POp(dist.irecv, x, BEFORE) for x in received]
    ):
        task.wait()
    assert [(x.min().item(), x.max().item()) for x in received] == [(BEFORE, BEFORE)] * 2

    group = dist.new_group(list(range(SIZE)))  # whose first call leaves out rank 0, if it can
    if RANK == SIZE - 1:
        dist.send(paddle.to_tensor([7, 8]), SIZE - 2, group)
    elif RANK == SIZE - 2:
        dist.recv(x := paddle.zeros([2], "int64"), SIZE - 1, group)
        equal(x, [7, 8])
        with pytest.raises(ValueError, match="must receive what it sends to itself"):
            dist.send(x, RANK)


def subgroups():
    ranks = sorted({0, SIZE - 1})
    group = dist.new_group(ranks)
    if RANK in ranks:
        x = paddle.to_tensor([RANK + 1.0])
        with profiler.profile() as profile:
            dist.all_reduce(x, group=group)
            dist.broadcast(y := x * RANK, ranks[1], group)
            DEVICE.synchronize()
        equal(y, [(SIZE + 1) * (SIZE - 1)])
        kinds = {event.kind for event in profile.events if event.name == "all_reduce"}
        print("all_reduce went", "through the plugin" if "launch" in kinds else "through the host")
