"""What the scripts that run on every rank share. Their arguments are a device and a mesh."""

import contextlib
import json
import sys

import numpy as np

import framework_core as fc
from framework_core import distributed
from framework_core.distributed import (
    Partial,
    Replicate,
    Shard,
    collectives,
    from_local,
    shard_tensor,
)


def random_placements(rng, shape, mesh, *, partial=True):
    """Any that fit: even or not, in blocks, with empty shards, and twice on one axis."""
    while True:
        placements = [_placement(rng, shape, ranks, partial) for ranks in mesh]
        shards = [p for p in placements if isinstance(p, Shard)]
        axes = [p.axis for p in shards]
        if all(axes.count(p.axis) == 1 or p == Shard(p.axis) for p in shards):
            return placements


def _placement(rng, shape, ranks, partial):
    kind = rng.randrange(8)
    if kind < 2 or not shape:
        return Partial() if partial and kind % 2 else Replicate()
    axis = rng.randrange(len(shape))
    if kind < 6 or not shape[axis]:
        return Shard(axis)
    blocks = rng.choice([n for n in (1, 2, 3) if shape[axis] % n == 0])
    period = shape[axis] // blocks
    cuts = sorted(rng.randint(0, period) for _ in range(ranks - 1))
    return Shard(axis, blocks=blocks, sizes=np.diff([0, *cuts, period]).tolist())


def scattered(rng, values, mesh, placements=None):
    """A sharded tensor. Where it is partial, every rank has a term of its own."""
    if placements is None:
        placements = random_placements(
            rng, values.shape, mesh.shape, partial=values.dtype.kind in "fi"
        )
    x = shard_tensor(fc.asarray(values), mesh, placements)
    if Partial() not in placements or values.dtype.itemsize < 4:
        return x
    part = x.local().numpy()
    for dim, placement in enumerate(placements):
        if placement == Partial():
            ranks = mesh.shape[dim]
            part = part + part.dtype.type(1 - ranks * (mesh.position[dim] == ranks - 1))
    return from_local(fc.asarray(np.asarray(part)), mesh, placements, shape=values.shape)


@contextlib.contextmanager
def counted():
    """Lists the collectives that are made, each as its name and the elements that it is given."""
    calls, names = [], ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
    originals = {name: getattr(collectives, name) for name in names}

    def counting(name):
        def call(x, *arguments, **keywords):
            calls.append((name, x.size))
            return originals[name](x, *arguments, **keywords)

        return call

    vars(collectives).update({name: counting(name) for name in names})
    try:
        yield calls
    finally:
        vars(collectives).update(originals)


@contextlib.contextmanager
def noting(what):
    try:
        yield
    except Exception as error:
        error.add_note(str(what))
        raise


def main(jobs):
    """Runs `DEVICE MESH JOB[=ARGUMENT]...`, and prints what the jobs return on rank 0, as JSON."""
    device, shape, *wanted = sys.argv[1:]
    distributed.init(device, timeout=120)
    mesh = distributed.Mesh([int(n) for n in shape.split("x")])
    results = {}
    with fc.fallback("error"):
        for name, _, argument in (word.partition("=") for word in wanted):
            results[name] = jobs[name](mesh, *[argument] * bool(argument))
    if distributed.rank() == 0:
        print(json.dumps(results))
