"""Values for samples of any size: sweeps of a dtype's range, and patterns that select a path."""

import math
from collections.abc import Callable

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray, Shape

Generator = np.random.Generator
_RUN = 64  # elements of one family in a row, since a vector may take a path for all its lanes


def _bits(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _moved(rng: Generator, x: HostArray, places: int) -> HostArray:
    """Each float up to that many places away. None leaves or joins the finite ones."""
    steps = rng.integers(-places, places + 1, x.shape).astype(_bits(x.dtype))
    moved = np.asarray(x.view(steps.dtype) + steps).view(x.dtype)
    return np.where(np.isfinite(moved) & np.isfinite(x), moved, x)


def _float_families(rng: Generator, dtype: DType) -> list[Callable[[int], HostArray]]:
    info = dtypes.finfo(dtype)
    lowest, reach = info.minexp - info.nmant, math.log(float(info.max))

    def powers(low: float, high: float) -> Callable[[int], HostArray]:
        return lambda n: np.exp2(rng.uniform(low, high, n))

    def near(centres: Callable[[int], HostArray]) -> Callable[[int], HostArray]:
        return lambda n: dtypes.widen(_moved(rng, dtypes.convert(centres(n), dtype), 1))

    def ties(n: int) -> HostArray:
        """Halfway between two numbers of a shorter type, down to float16's subnormals."""
        kept = rng.choice((3, 8, 11, 24), n)
        odd = 2 * np.floor(np.exp2(kept - 1 + rng.random(n))) + 1
        return np.asarray(np.ldexp(odd, rng.integers(-26, 18, n) - kept))

    return [
        powers(lowest, info.maxexp - 0.01),
        powers(-30, 0),
        powers(-4, 4),
        powers(0, min(34, info.maxexp - 1)),
        lambda n: rng.uniform(0, 1, n),
        lambda n: rng.uniform(0, 12, n),
        lambda n: rng.uniform(0, 1.2 * reach, n),
        lambda n: 1 + rng.choice((-1, 1), n) * powers(-info.nmant - 1, -1)(n),
        lambda n: rng.integers(0, 40, n) / rng.choice((1, 1, 2), n),
        near(lambda n: np.floor(powers(0, min(info.nmant + 3, info.maxexp - 1))(n)) / 2),
        near(lambda n: np.floor(powers(0, 17)(n)) * (math.pi / 2)),
        near(lambda n: np.exp2(rng.integers(lowest, info.maxexp, n).astype(float))),
        near(ties),
        lambda n: rng.choice((0, 1, np.inf, np.nan, float(info.max), 65504, 65520), n),
    ]


def _integer_families(rng: Generator, dtype: DType) -> list[Callable[[int], HostArray]]:
    width = 8 * dtype.itemsize

    def anything(n: int) -> HostArray:
        shifts = rng.integers(0, width, n, np.uint64)
        return np.asarray(rng.integers(0, 2**width, n, np.uint64) >> shifts)

    def power(n: int) -> HostArray:
        return np.asarray(np.uint64(1) << rng.integers(0, width, n, np.uint64))

    def nudged(x: HostArray) -> HostArray:
        return np.asarray(x + rng.integers(-1, 2, x.shape).astype(np.uint64))

    def ties(n: int) -> HostArray:
        """Halfway between two floats."""
        top = power(n)
        return nudged(top + (top >> rng.choice(np.array([8, 11, 24, 53], np.uint64), n)))

    return [
        anything,
        lambda n: rng.integers(0, 2**width, n, np.uint64),
        lambda n: rng.integers(0, 70, n, np.uint64),
        lambda n: nudged(power(n)),
        lambda n: anything(n) * power(n),  # whose low bits are all 0
        ties,
    ]


@np.errstate(all="ignore")
def sweep(rng: Generator, shape: Shape, dtype: DType, *, signalling: bool) -> HostArray:
    """Every value of the dtype if they fit, else some from each range that code tells apart.

    NaNs have any payload. They are quiet unless `signalling`.
    """
    size, bits, is_float = math.prod(shape), _bits(dtype), dtype in dtypes.FLOATS
    if size >= 256**dtype.itemsize:
        values = rng.permutation(size).astype(bits).view(dtype)
    else:
        families = (_float_families if is_float else _integer_families)(rng, dtype)
        run = _RUN if size > 16 * _RUN else 1
        chosen = rng.integers(len(families), size=-(-size // run)).repeat(run)[:size]
        wide = np.empty(size, np.float64 if is_float else np.uint64)
        for number, family in enumerate(families):
            wide[chosen == number] = family(int(np.count_nonzero(chosen == number)))
        negative = rng.random(size) < (0.1 if dtype.kind == "u" else 0.4)
        values = dtypes.convert(np.where(negative, -wide, wide), dtype)
    if is_float:
        fraction, nans = int(dtypes.finfo(dtype).nmant), np.isnan(values)
        ends = np.array([1, 2**fraction - 1, 2 ** (fraction - 1)], bits)
        payload = rng.choice(ends, np.count_nonzero(nans)) | (0 if signalling else ends[2])
        raw = values.view(bits)
        raw[nans] = raw[nans] & ~ends[1] | payload
    return values.reshape(shape)


@np.errstate(all="ignore")
def related(rng: Generator, a: HostArray, b: HostArray) -> HostArray:
    """`b`, in part replaced by what is hard beside `a`: its neighbours, opposite or divisors."""
    if a.dtype not in dtypes.REAL_NUMBERS:
        return b
    factors = rng.integers(1, 12, a.shape)
    if a.dtype in dtypes.FLOATS:
        others = [_moved(rng, a, 2), dtypes.convert(np.asarray(dtypes.widen(a) / factors), a.dtype)]
    else:
        bit = np.left_shift(np.ones_like(a), rng.integers(0, 8 * a.itemsize, a.shape, a.dtype))
        others = [a ^ bit, a // factors.astype(a.dtype)]
    for other in (*others, -a):
        b = np.where(rng.random(a.shape) < 0.07, other, b)
    return b


@np.errstate(all="ignore")
def around(rng: Generator, x: HostArray, scalar: float) -> HostArray:
    """`x`, in part replaced by multiples of a scalar and by their neighbours."""
    if x.dtype not in dtypes.REAL_NUMBERS:
        return x
    factors = np.exp2(rng.uniform(0, 12, x.shape)) * rng.choice((-1, 1, 1), x.shape)
    multiples = factors.astype(np.int64).astype(x.dtype) * np.array(scalar, x.dtype)
    if x.dtype in dtypes.FLOATS:
        near = _moved(rng, multiples, 1)
    else:
        near = multiples + rng.integers(-1, 2, x.shape).astype(x.dtype)
    return np.where(rng.random(x.shape) < 0.3, near, x)


def _edges(rng: Generator, extent: int, shape: Shape) -> HostArray:
    """Positions along an axis: at its end, on both sides of the edges of blocks, and anywhere."""
    block = 1 << rng.integers(0, max(extent - 1, 1).bit_length(), shape)
    anywhere = rng.integers(extent, size=shape)
    edge = np.where(rng.random(shape) < 0.5, extent - 1, anywhere) // block * block
    last = extent - 1 - rng.integers(0, 3, shape)
    options = [last, last, edge, edge - 1, anywhere]
    return np.asarray(np.choose(rng.integers(len(options), size=shape), options) % extent)


def spiked(rng: Generator, values: HostArray) -> HostArray:
    """Along the longest axis a few elements stand out, so that a result shows if one is lost.

    Some come twice, in places that may be far apart.
    """
    if not values.ndim or not values.size:
        return values
    axis = values.shape.index(max(values.shape))
    extent, lines = values.shape[axis], (*values.shape[:axis], 1, *values.shape[axis + 1 :])
    peaks: list[HostArray]
    if values.dtype == dtypes.bool_:
        usual = rng.random(lines) < 0.5
        values, peaks = np.broadcast_to(usual, values.shape).copy(), [~usual]
    else:
        height = min(max(12, math.sqrt(extent) / 4), 60 if values.itemsize <= 2 else math.inf)
        signs = (1,) if values.dtype.kind == "u" else (-1, 1)
        peaks = [sign * height * rng.uniform(1, 2, lines) for sign in signs]
    for peak in peaks:
        first = _edges(rng, extent, lines)
        second = np.where(rng.random(lines) < 0.25, _edges(rng, extent, lines), first)
        for places in (first, second):
            np.put_along_axis(values, places, dtypes.convert(peak, values.dtype), axis)
    return values


def patterned(rng: Generator, shape: Shape, dtype: DType, *, tame: bool) -> HostArray:
    """Floats with a structure that a kernel may exploit, or trip over."""
    x = np.asarray(rng.standard_normal(shape))
    if not x.size or not shape:
        return x
    axis = int(rng.choice((len(shape) - 1, *[shape.index(max(shape))] * 2)))
    lines, count = np.moveaxis(x, axis, -1).reshape(-1, shape[axis]).copy(), 7 if tame else 9
    kinds = rng.permutation(len(lines) + count) % count  # in turn, or one for all lines
    kinds = kinds[: len(lines)] if rng.random() < 0.6 else kinds[:1].repeat(len(lines))
    for kind in np.unique(kinds):
        lines[kinds == kind] = _pattern(rng, kind, lines[kinds == kind], dtype, tame)
    return np.moveaxis(lines.reshape(np.moveaxis(x, axis, -1).shape), -1, axis)


def _pattern(rng: Generator, kind: int, x: HostArray, dtype: DType, tame: bool) -> HostArray:
    """Of each row of a matrix."""
    shape, axis, is_half = x.shape, 1, dtype == dtypes.float16
    along, lines = np.arange(shape[1]), (shape[0], 1)
    match kind:
        case 0:  # nothing reaches 0
            return np.asarray(-np.abs(x) - 0.01 if tame else (np.abs(x) + 1) * rng.choice((-9, 9)))
        case 1:
            return np.asarray(np.sort(x, axis) * rng.choice((-1, 1)))
        case 2:  # all small, or all large
            return np.asarray(
                x * 2.0 ** rng.choice((-12, -8, -5, 2) if is_half else (-24, -12, -8, 6, 18))
            )
        case 3:  # each line has its own magnitude
            return np.asarray(x * np.exp2(rng.uniform(*((-11, 2) if is_half else (-12, 6)), lines)))
        case 4:  # as after a ReLU, with lines of nothing but zeros
            return np.asarray(np.maximum(x, 0) * (rng.random(lines) < 0.7))
        case 5:  # masked at the start or the end
            masked = (along < rng.integers(shape[axis], size=lines)) & (rng.random(lines) < 0.8)
            return np.where(np.flip(masked, axis) if rng.random() < 0.3 else masked, -np.inf, x)
        case 6:  # one value that is not finite, in some lines
            chosen = (along == _edges(rng, shape[axis], lines)) & (rng.random(lines) < 0.7)
            return np.where(chosen, rng.choice((np.nan, np.nan, np.inf, -np.inf), lines), x)
        case 7:
            return np.asarray(np.round(x))
        case _:  # lines of one value
            level = rng.choice((-np.inf, np.inf, 0.0, -1.5, float(dtypes.finfo(dtype).min)), lines)
            return np.where(rng.random(lines) < 0.5, level, x)


def positions(rng: Generator, shape: Shape, extent: int) -> HostArray:
    """Indices in an order that a kernel may exploit. Some are at the far end of the axis."""
    size = math.prod(shape)
    anywhere, last = rng.integers(extent, size=size), extent - 1 - rng.integers(0, 4, size) % extent
    run = (np.arange(size) + max(extent - size, 0)) % extent
    match int(rng.integers(8)):
        case 0:
            flat = np.sort(np.where(rng.random(size) < 0.3, last, anywhere))
        case 1:
            flat = run
        case 2:  # its two ends look like a run's
            flat = np.concatenate([run[:1], rng.permutation(run[1:-1]), run[1:][-1:]])
        case 3:  # a few, over and over
            flat = rng.choice(np.append(last[:2], anywhere[:1]), size)
        case 4:
            flat = np.where(rng.random(size) < 0.5, last, anywhere)
        case _:
            flat = np.where(rng.random(size) < 0.4, last, anywhere)
            flat = np.where(rng.random(size) < 0.1, 0, flat) - extent * (rng.random(size) < 0.4)
    return np.asarray(flat).reshape(shape)
