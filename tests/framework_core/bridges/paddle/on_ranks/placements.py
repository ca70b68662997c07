"""`reshard` between random placements and meshes, against NumPy."""

import random

import numpy as np
from ranks import RANK, SIZE, dist, equal, on_cpu, paddle

REDUCE = dist.ReduceType
KINDS = {REDUCE.kRedSum: np.sum, REDUCE.kRedMax: np.max, REDUCE.kRedAvg: np.mean}


def _mesh(rng):
    shapes = [[SIZE], [1], [2], [1, SIZE], *[[2, 2]] * 3 * (SIZE == 4)]
    shape = rng.choice(shapes)
    ranks = np.reshape(rng.sample(range(SIZE), int(np.prod(shape))), shape)
    return dist.ProcessMesh(ranks, dim_names=["x", "y"][: len(shape)])


def _placements(rng, mesh):
    axes = rng.sample(range(3), mesh.ndim)
    return [rng.choice([dist.Shard(axis), dist.Shard(axis), dist.Replicate()]) for axis in axes]


def _own_part(whole, mesh, placements):
    """As Paddle's own CPU code splits it."""
    with on_cpu():
        return dist.shard_tensor(paddle.to_tensor(whole), mesh, placements)._local_value().numpy()


def resharding():
    for seed in range(40):
        rng = random.Random(seed)
        whole = np.random.default_rng(seed).integers(-9, 9, (7, 12, 10)).astype("f4")
        mesh = _mesh(rng)
        x = dist.shard_tensor(paddle.to_tensor(whole), mesh, _placements(rng, mesh))
        for _ in range(3):
            mesh = mesh if rng.random() < 0.6 else _mesh(rng)
            placements, before = _placements(rng, mesh), (x.process_mesh, x.placements)
            x = dist.reshard(x, mesh, placements)
            if RANK in mesh.process_ids:
                equal(x._local_value(), _own_part(whole, mesh, placements), f"{seed}: {before}")


def partial_values():
    mesh = dist.ProcessMesh(list(range(SIZE)), dim_names=["x"])
    every = SIZE * np.random.default_rng(0).integers(-9, 9, (SIZE, 7, 2)).astype("f4")
    for kind, reduce in KINDS.items():
        x = dist.auto_parallel.api.dtensor_from_local(
            paddle.to_tensor(every[RANK]), mesh, [dist.Partial(kind)]
        )
        for placement in (dist.Shard(0), dist.Replicate()):
            y = dist.reshard(x, mesh, [placement])
            equal(y._local_value(), _own_part(reduce(every, 0), mesh, [placement]))
        again = dist.reshard(dist.reshard(y, mesh, [dist.Partial(kind)]), mesh, [dist.Replicate()])
        equal(again._local_value(), reduce(every, 0))
