"""Random ops, views and placements, against NumPy on whole arrays."""

import random

import numpy as np
from common import noting, random_placements, scattered
from support.gradients import check_gradients
from support.programs import Program

import framework_core as fc
from device_sdk import dtypes
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from framework_core.core.tensor import ops
from framework_core.distributed import Partial, Replicate, Shard, shard_tensor


def seeds(argument):
    """`COUNT`, or `FIRST:END` to repeat a failure."""
    return range(*map(int, argument.split(":")))


def own_part(values, placements, mesh):
    """What a rank holds, by the manual's definition, if no axis is sharded twice."""
    for placement, ranks, rank in zip(placements, mesh.shape, mesh.position, strict=True):
        if isinstance(placement, Shard):
            blocks = np.arange(values.shape[placement.axis]).reshape(placement.blocks, -1)
            cuts = ranks if placement.sizes is None else np.cumsum(placement.sizes)[:-1]
            own = np.array_split(blocks, cuts, axis=1)[rank]
            values = np.take(values, own.reshape(-1), placement.axis)
    return values


def resharding(mesh, count):
    kinds = (np.float32, np.int64, np.bool_, dtypes.bfloat16, np.complex64, np.uint8)
    for seed in seeds(count):
        rng = random.Random(seed)
        shape = tuple(rng.choice((1, 2, 3, 4, 6, 7, 12)) for _ in range(rng.randrange(4)))
        dtype = np.dtype(rng.choice(kinds))
        values = np.asarray(np.random.default_rng(seed).integers(0, 9, shape)).astype(dtype)
        x = scattered(rng, values, mesh)
        for _ in range(3):
            placements = random_placements(rng, shape, mesh.shape, partial=dtype != np.bool_)
            with noting((seed, shape, x.placements, placements)):
                x = shard_tensor(x, mesh, placements)
                np.testing.assert_array_equal(x.numpy(), values, strict=True)
                axes = [p.axis for p in placements if isinstance(p, Shard)]
                if Partial() not in placements and len(set(axes)) == len(axes):
                    expected = own_part(values, placements, mesh)
                    np.testing.assert_array_equal(x.local().numpy(), expected, strict=True)
    return len(seeds(count))


def _drawn(name, seed):
    op = CATALOGUE[name]
    usual = [d for d in (dtypes.float64, dtypes.int32) if d in op.dtypes] or op.dtypes
    dtype = usual[seed % 4 == 3 and -1]
    draw = Draw([11, seed], "empty" if seed % 16 == 15 else "small", "plain", seed)
    return op.sample(draw, dtype)


def _check_op(mesh, name, seed):
    op, rng = CATALOGUE[name], random.Random(f"{name}{seed}")
    operands, keywords = _drawn(name, seed)
    expected = op.evaluate(*operands, **keywords)

    def placed(x, plain=False):
        if not isinstance(x, np.ndarray):
            return x
        if plain:
            return fc.asarray(x)
        # Terms that cancel are rounded, which a step function or a singular point would magnify.
        exact = x.dtype.kind == "i" or name in _SMOOTH
        return scattered(rng, x, mesh, random_placements(rng, x.shape, mesh.shape, partial=exact))

    given = [placed(x, i > 0 and rng.random() < 0.25) for i, x in enumerate(operands)]
    out = placed(np.zeros_like(expected[0]), rng.random() < 0.2) if seed % 3 == 1 else None
    out = out if len(expected) == 1 else None
    on_host = op.kind == "host" or expected[0].dtype in dtypes.COMPLEX  # as on one device
    placements = [getattr(x, "placements", None) for x in (*given, out)]
    with noting(placements), fc.fallback("allow" if on_host else "error"):
        results = getattr(ops, name)(*given, **keywords, out=out)
        results = [x.numpy() for x in (results if isinstance(results, tuple) else [results])]
        if op.counted:
            results[0], expected[0] = (x[0][: expected[1]] for x in (results, expected))
        for actual, wanted in zip(results, expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            _assert_close(name, actual, wanted)


def _assert_close(name, actual, wanted):
    if wanted.dtype.kind in "biu":
        rounded = name.startswith("quantized")  # either neighbour of a tie
        np.testing.assert_allclose(actual.astype(object).astype(float), wanted, 0, rounded)
    else:
        precision = 1e-9 if wanted.dtype.itemsize >= 8 else 1e-4 if wanted.itemsize == 4 else 1e-2
        actual, wanted = dtypes.widen(actual), dtypes.widen(wanted)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(actual, wanted, precision, precision * scale)


_SMOOTH = frozenset(
    "copy add subtract negative multiply sum mean cumsum matmul linear feed_forward attention "  # noqa: SIM905
    "softmax layer_norm conv2d take gather scatter_add tanh cross_entropy avg_pool2d".split()
)


def catalogue(mesh, count):
    """Every op, on the catalogue's own samples, against its NumPy reference."""
    for name in CATALOGUE:
        for seed in seeds(count):
            with noting((name, seed)):
                _check_op(mesh, name, seed)
    return len(CATALOGUE) * len(seeds(count))


#: Elementwise ops share one rule, and these stand for the rest.
_DIFFERENTIATED = sorted(
    _SMOOTH
    | {"prod", "max", "min", "where", "divide", "log_softmax", "batch_norm", "scatter", "gelu"}
    | {"conv2d_input_grad", "conv2d_weight_grad", "max_pool2d", "avg_pool2d_grad"}
)


def _check_gradient(mesh, name, seed):
    op, rng = CATALOGUE[name], random.Random(f"{name}{seed}")
    operands, keywords = op.sample(Draw([7, seed], "small", "plain", seed), dtypes.float64)

    def moved(x):
        if not isinstance(x, fc.Tensor):
            return x
        partial = name in _SMOOTH and x.dtype.kind == "f"
        return shard_tensor(x, mesh, random_placements(rng, x.shape, mesh.shape, partial=partial))

    check_gradients(
        lambda *given: moved(getattr(ops, name)(*map(moved, given), **keywords)),
        lambda *given: op.evaluate(*given, **keywords)[0],
        operands,
    )


def gradients(mesh, count):
    """Against central differences of the NumPy reference."""
    for name in _DIFFERENTIATED:
        for seed in seeds(count):
            with noting((name, seed)):
                _check_gradient(mesh, name, seed)
    return len(_DIFFERENTIATED) * len(seeds(count))


def programs(mesh, count):
    """Views, writes through them, and plain tensors among the sharded ones."""
    for seed in seeds(count):
        program, rng = Program(seed), random.Random(seed)
        arrays = program.arrays(seed)
        pool = [scattered(rng, x, mesh) if rng.random() < 0.8 else fc.asarray(x) for x in arrays]
        with noting(seed):
            actual = [*program.run(fc, pool), *pool]
            for x, wanted in zip(actual, [*program.run(np, arrays), *arrays], strict=True):
                np.testing.assert_allclose(x.numpy(), wanted, 1e-4, 1e-4)
    return len(seeds(count))


def _random_view(rng, shape):
    """A function of a namespace and an array."""
    kind, rank = rng.randrange(5), len(shape)
    if kind == 0:
        order = rng.sample(range(rank), rank)
        return lambda xp, x: xp.permute_dims(x, order)
    if kind == 1:
        left, extents = int(np.prod(shape)), []
        for _ in range(rng.randrange(3)):
            extents.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= extents[-1]
        return lambda xp, x: xp.reshape(x, (*extents, left))
    if kind == 2 and rank < 4:
        wide = (2, *(3 if n == 1 else n for n in shape))
        return lambda xp, x: xp.broadcast_to(x, wide)
    key = []
    for n in shape:
        start = rng.randrange(n)
        part = slice(start, rng.randint(start + 1, n), rng.choice((1, 1, 2)))
        key.append(rng.choice((*[slice(None)] * 3, part, part, start, slice(None, None, -1))))
    return lambda xp, x: x[(*key, ...)]


def _chain(rng, values):
    steps = []
    for _ in range(rng.randint(1, 3)):
        steps.append(_random_view(rng, values.shape))
        values = steps[-1](np, values)

    def viewed(xp, x):
        for step in steps:
            x = step(xp, x)
        return x

    return viewed


def _check_views(mesh, seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice((1, 2, 3, 4, 6, 8)) for _ in range(rng.randint(1, 3)))
    values = np.random.default_rng(seed).integers(-9, 9, shape).astype(np.float32)
    positions = np.arange(values.size).reshape(shape)
    leaf = scattered(rng, values, mesh)
    leaf.requires_grad = True
    home = tuple(Replicate() if p == Partial() else p for p in leaf.placements)

    # loss = the sum, over views, of view(y) * weights, where y is 2 x with one slice tripled.
    key = tuple(slice(rng.randrange(n), None) if rng.random() < 0.4 else slice(None) for n in shape)
    y, factors = leaf * 2, np.full(shape, 2, np.float32)
    y[key] *= 3
    factors[key] *= 3
    loss, slopes = 0, np.zeros(values.size, np.float32)
    for _ in range(rng.randint(1, 3)):
        view = _chain(rng, values)
        np.testing.assert_array_equal(view(fc, y).numpy(), view(np, values * factors))
        picked = view(np, positions)
        weights = np.asarray(np.arange(picked.size, dtype=np.float32).reshape(picked.shape) % 5)
        loss = loss + fc.sum(view(fc, y) * scattered(rng, weights, mesh))
        np.add.at(slopes, picked.reshape(-1), weights.reshape(-1))
    loss.backward()
    assert leaf.grad.placements == home
    np.testing.assert_array_equal(leaf.grad.numpy(), slopes.reshape(shape) * factors)


def views(mesh, count):
    """Values and gradients through chains of views. All numbers are small integers, so exact."""
    for seed in seeds(count):
        with noting(seed):
            _check_views(mesh, seed)
    return len(seeds(count))


JOBS = {job.__name__: job for job in (resharding, catalogue, gradients, programs, views)}
