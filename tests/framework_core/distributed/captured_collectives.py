"""Run on every rank: `captured_collectives.py DEVICE SEEDS`. Rank 0 names the checks that passed.

NumPy plays all the ranks at once, which gives each its expected values.
"""

import random
import sys

import numpy as np

import framework_core as fc
from device_sdk import porting, profiler
from framework_core import distributed

DEVICE, SEEDS = distributed.init(sys.argv[1], timeout=120), range(int(sys.argv[2]))
RANK, SIZE = distributed.rank(), distributed.world_size()
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE
equal = np.testing.assert_array_equal

VIEWS = [lambda x: x, lambda x: x.mT, lambda x: x[..., ::-1], lambda x: x[..., 1:]]


def _overlapped(x, other):
    pending = distributed.start_all_reduce(x)
    other += 1
    pending.wait()


def _ring(x, other):
    received = fc.empty_like(x)
    distributed.exchange({AFTER: x}, {BEFORE: received})
    x[...] = received


def _pair(x, other):
    if RANK < 2:
        (distributed.receive if RANK else distributed.send)(x, 1 - RANK)


def _set(x, values):
    x[...] = values


#: What one rank does to a view of a square tensor; and the same for all the ranks' views, stacked.
STEPS = [
    (lambda x, y: distributed.all_reduce(x), lambda x, y: _set(x, x.sum(0))),
    (lambda x, y: distributed.all_reduce(x, "max"), lambda x, y: _set(x, x.max(0))),
    (lambda x, y: distributed.reduce(x, 1), lambda x, y: _set(x[1], x.sum(0))),
    (lambda x, y: distributed.broadcast(x, 1), lambda x, y: _set(x, x[1].copy())),
    (lambda x, y: _set(x, distributed.all_gather(x)[0]), lambda x, y: _set(x, x[0].copy())),
    (lambda x, y: _set(x, distributed.reduce_scatter(x)), lambda x, y: _set(x, x.sum(0)[:, None])),
    (
        lambda x, y: _set(x, distributed.all_to_all(x)),
        lambda x, y: _set(x, x.swapaxes(0, 1).copy()),
    ),
    (_overlapped, lambda x, y: (_set(x, x.sum(0)), _set(y, y + 1))),
    (_ring, lambda x, y: _set(x, np.roll(x, 1, 0))),
    (_pair, lambda x, y: _set(x[1], x[0])),
    (lambda x, y: distributed.barrier(), lambda x, y: None),
    (lambda x, y: _set(y, y - x[:, :1]), lambda x, y: _set(y, y - x[..., :1])),
    (lambda x, y: _set(x, RANK), lambda x, y: _set(x, np.arange(SIZE)[:, None, None])),
]


def _run(steps, pool, side):
    for step, view, first, second in steps:
        STEPS[step][side](VIEWS[view](pool[first]), pool[second])


def random_programs():
    """On arguments, state and temporaries, through views, with and without symbols."""
    for seed in SEEDS:
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        steps = [
            (rng.randrange(len(STEPS)), rng.randrange(len(VIEWS)), *rng.sample(range(4), 2))
            for _ in range(10)
        ]
        state = fc.zeros((SIZE, SIZE), dtype=fc.float32)

        def function(x, steps=steps, state=state):
            pool = [x, state, x + 1, x + 1]
            _run(steps, pool, 0)
            return pool[2]

        static = fc.to_static(function, dynamic_axes={"x": [1]} if seed % 3 == 2 else None)
        kept = np.zeros((SIZE,) * 3, np.float32)
        for _ in range(3):
            given = numbers.integers(-3, 4, (SIZE,) * 3).astype(np.float32)
            x, pool = fc.asarray(given[RANK]), [given, kept, given + 1, given + 1]
            _run(steps, pool, 1)
            for actual, expected in zip((x, state, static(x)), pool, strict=False):
                equal(actual.numpy(), expected[RANK], f"seed {seed}")
        assert static.trace_count == 1, static.trace_reason


def _collectives_of(graph):
    return [op.name.removeprefix("collective.") for op in graph if op.is_collective]


def passes_keep_each_in_its_place():
    """Those that are unused, equal, or have a constant operand."""

    @fc.to_static
    def function(x):
        distributed.all_gather(x)
        distributed.all_gather(x)
        constant = fc.ones(2)
        distributed.all_reduce(constant)
        distributed.start_all_reduce(x)
        return constant

    graph = function.graph(x := fc.ones(3))
    expected = ["all_gather", "all_gather", "all_reduce", "start_all_reduce", "wait"]
    assert _collectives_of(graph) == expected, graph
    assert "collective.start_all_reduce(%0, op=sum)" in str(graph), graph
    if RANK:  # the others run it eagerly, and would disagree about any change
        function = function.__wrapped__
    assert function(x).tolist() == [SIZE] * 2
    distributed.barrier()
    assert x.tolist() == [SIZE] * 3


def one_trace_serves_all_lengths_and_each_group_has_its_own():
    turned = distributed.new_group(range(SIZE - 1, -1, -1))

    def gather(x, group):
        distributed.start_all_reduce(x[:0], group=group).wait()
        return distributed.all_gather(x * RANK, group=group)

    gather = fc.to_static(gather, dynamic_axes={"x": [0]})
    for length in range(2, 6):
        for group, order in ((None, range(SIZE)), (turned, turned.ranks)):
            assert gather(fc.ones(length), group).tolist() == [[rank] * length for rank in order]
    assert gather.trace_count == 2, gather.trace_reason


def a_wait_may_be_on_the_other_side_of_the_call():
    def finish(x, pending):
        pending.wait()
        return x + 1

    start, finish = fc.to_static(distributed.start_all_reduce), fc.to_static(finish)
    for value in range(3):
        x = fc.full(1000, float(value))
        start(x).wait()
        assert set(finish(x, distributed.start_all_reduce(x)).tolist()) == {value * SIZE**2 + 1}


def the_tools_see_a_replay():
    total = fc.to_static(distributed.all_reduce)
    total(x := fc.ones(4))
    with profiler.profile() as profile:
        total(x)
        DEVICE.synchronize()
    assert "all_reduce" in {e.name for e in profile.events if e.kind in ("collective", "range")}
    for tool in (porting.coverage(), porting.compare(folder=None)):
        with tool:
            total(x)
    assert (x.tolist(), total.trace_count) == ([SIZE**4] * 4, 1)


with fc.fallback("error"):
    for check in (
        random_programs,
        passes_keep_each_in_its_place,
        one_trace_serves_all_lengths_and_each_group_has_its_own,
        a_wait_may_be_on_the_other_side_of_the_call,
        the_tools_see_a_replay,
    ):
        check()
        if RANK == 0:
            print(check.__name__, flush=True)
