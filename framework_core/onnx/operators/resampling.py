"""Resize and GridSample. Resize's taps and weights depend only on shapes, and are tables."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError, dtypes
from device_sdk.host.views import normalize_axes
from framework_core.array_api.statistics import widened
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Context, Lowering, require
from framework_core.onnx.operators.windows import check_taps, trailing

_MAX_CORNERS = 256  # each takes ops of its own

_HALF = Fraction(1, 2)

#: Where output pixel `i` of `m` lies among `n` input pixels, at the scale `s`. It is linear in `i`.
_COORDINATES: dict[str, Callable[[Fraction, int, int, Fraction], Fraction]] = {
    "asymmetric": lambda i, m, n, s: i / s,
    "half_pixel": lambda i, m, n, s: (i + _HALF) / s - _HALF,
    "half_pixel_symmetric": lambda i, m, n, s: (n - m / s) / 2 + (i + _HALF) / s - _HALF,
    "pytorch_half_pixel": lambda i, m, n, s: ((i + _HALF) / s - _HALF) * (m > 1),
    "tf_half_pixel_for_nn": lambda i, m, n, s: (i + _HALF) / s,
    "align_corners": lambda i, m, n, s: i * (n - 1) / max(m - 1, 1),
    "tf_crop_and_resize": lambda i, m, n, s: i * (n - 1) / (m - 1) if m > 1 else _HALF * (n - 1),
}
_ROUNDINGS: dict[str, Callable[[HostArray], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _fractions(values: HostArray) -> list[Fraction]:
    """The simple fractions that were rounded to these floats: 4/5 for float32's 0.800000012.

    A pixel that the model's author put on a boundary then lies exactly on it.
    """
    require(np.isfinite(values).all(), "the scales and the region must be finite")

    def simplest(x: Any) -> Fraction:
        nearby = (Fraction(float(x)).limit_denominator(1 << bits) for bits in itertools.count())
        return next(each for each in nearby if values.dtype.type(float(each)) == x)

    with np.errstate(over="ignore"):
        return [simplest(x) for x in values.flat]


def _scaled_size(n: int, given: Any, simple: Fraction) -> int:
    """floor(n * scale), where the product may fall either side of a whole number.

    ONNX's evaluator multiplies exactly, ONNX Runtime in float32, and PyTorch took the scale as a
    double. They differ by at most one, so the median is what two of them give.
    """
    with np.errstate(over="ignore"):
        products = n * float(given), float(given * given.dtype.type(n)), n * float(simple)
    return math.floor(sorted(products)[1])


def _centres(mode: str, m: int, n: int, scale: Fraction, roi: Sequence[Fraction]) -> HostArray:
    """Each is one division of whole numbers, so rounding moves none off or across a boundary."""
    first, second = (_COORDINATES[mode](Fraction(i), m, n, scale) for i in (0, 1))
    if mode == "tf_crop_and_resize":
        first, second = (x * (roi[1] - roi[0]) + roi[0] * (n - 1) for x in (first, second))
    unit = math.lcm(first.denominator, second.denominator)
    return (np.arange(m) * float((second - first) * unit) + float(first * unit)) / float(unit)


def _cubic(distance: Any, a: float, *, near: bool) -> Any:
    """Keys' kernel, for distances up to 1 or from 1 to 2."""
    if near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _filter(ctx: Context, centres: HostArray, n: int, scale: float) -> tuple[HostArray, HostArray]:
    """The pixels that each centre draws on, and their weights."""
    zoom, cubic = min(scale, 1) if ctx.get("antialias") else 1, ctx["mode"] == "cubic"
    reach = math.ceil((1 + cubic) / zoom)
    check_taps(2 * reach * len(centres))
    taps = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - centres[:, None]) * zoom
    if cubic:
        near, far = (_cubic(distances, ctx["cubic_coeff_a"], near=side) for side in (True, False))
        weights = np.select([distances <= 1, distances < 2], [near, far])
    else:
        weights = np.maximum(1 - distances, 0)
    if ctx.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < n)
    totals = weights.sum(1, keepdims=True)
    return taps.clip(0, n - 1).astype(np.int64), weights / np.where(totals == 0, 1, totals)


def _resized_axis(ctx: Context, x: Tensor, axis: int, m: int, scale: Fraction, roi: Any) -> Any:
    n, later = x.shape[axis], x.ndim - 1 - axis
    mode = ctx.choice("coordinate_transformation_mode", *_COORDINATES)
    cropped = mode == "tf_crop_and_resize"
    if m == n and scale == 1 and not (cropped and tuple(roi) != (0, 1)):
        return x
    check_taps(m)
    centres = _centres(mode, m, n, scale, roi)
    if ctx["mode"] == "nearest":
        rounding = (
            "ceil" if ctx.version < 11 and scale < 1 else ctx.choice("nearest_mode", *_ROUNDINGS)
        )
        y = ctx.op(
            "take", x, _ROUNDINGS[rounding](centres).clip(0, n - 1).astype(np.int64), axis=axis
        )
    else:
        taps, weights = _filter(ctx, centres, n, float(scale))
        terms = ctx.op("take", x, taps, axis=axis) * ctx.tensor(
            trailing(weights.astype(x.dtype), later)
        )
        y = op.sum(terms, axes=axis + 1)
    if cropped:
        outside = trailing((centres < 0) | (centres > n - 1), later)
        y = ctx.op("where", outside, np.array(ctx["extrapolation_value"]).astype(y.dtype), y)
    return y


def _resize(
    ctx: Context, x: Tensor, roi: HostArray | None = None, scales: HostArray | None = None,
    sizes: HostArray | None = None,
) -> Any:  # fmt: skip
    if ctx.version < 11:
        roi, scales = None, roi
    axes = normalize_axes(ctx.get("axes"), x.ndim)
    given = [t for t in (scales, sizes) if t is not None and t.size]
    require(
        len(given) == 1 and given[0].shape == (len(axes),), f"it needs {len(axes)} scales or sizes"
    )
    old = [x.shape[axis] for axis in axes]
    if given[0] is scales:
        require((given[0] > 0).all(), "the scales must be positive")
        factors = _fractions(given[0])
        new = list(map(_scaled_size, old, given[0], factors))
    else:
        new = list(ctx.ints(given[0]))
        factors = [Fraction(m, max(n, 1)) for m, n in zip(new, old, strict=True)]
        policy = ctx.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(axes)
            new = [math.floor(n * factors[0] + _HALF) for n in old]
    require(all(0 <= m < 2**31 for m in new), "each size must be from 0 to 2^31")
    shape = tuple((dict(enumerate(x.shape)) | dict(zip(axes, new, strict=True))).values())
    if 0 in shape:
        return fc.zeros(shape, dtype=x.dtype, device=x.device)
    ranges: list[Any] = [(0, 1)] * len(axes)
    is_cropped = ctx.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped and roi is not None and roi.size:
        ranges = [_fractions(ends) for ends in roi.reshape(2, -1).T]
    y = x
    if ctx.choice("mode", "nearest", "linear", "cubic") != "nearest":
        y = ctx.cast(x, dtypes.promote([x.dtype, dtypes.float32]))
    for i, axis in enumerate(axes):
        y = _resized_axis(ctx, y, axis, shape[axis], factors[i], ranges[i])
    if x.dtype in dtypes.INTEGERS and y.dtype != x.dtype:
        y = op.clip(op.round(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return ctx.cast(y, x.dtype)


def _reflected(x: Tensor, low: float, high: float) -> Tensor:
    if low == high:
        return fc.full_like(x, low)
    return high - abs((x - low) % (2 * (high - low)) - (high - low))


def _grid_taps(ctx: Context, unit: Tensor, n: int) -> list[tuple[Tensor, Tensor, Any]]:
    """For coordinates in [-1, 1] along one axis: each tap's pixel, its validity and its weight."""
    mode = ctx.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix(
        "bi"
    )
    padding = ctx.choice("padding_mode", "zeros", "border", "reflection")
    margin = 0 if ctx["align_corners"] else 0.5
    centre = (unit + 1) * ((n - 1) / 2 + margin) - margin
    left = op.floor(centre)
    rest = centre - left
    taps: list[tuple[Tensor, Any]] = [(left, 1 - rest), (left + 1, rest)]
    if mode == "nearest":
        inside = _reflected(centre, -margin, n - 1 + margin) if padding == "reflection" else centre
        taps = [(op.round(inside), 1.0)]
    elif mode == "cubic":
        taps = [(left + k, _cubic(abs(rest - k), -0.75, near=k in (0, 1))) for k in range(-1, 3)]
    results = []
    for pixel, weight in taps:
        if padding == "reflection" and mode != "nearest":
            pixel = _reflected(pixel, -margin, n - 1 + margin)
        near = op.where(pixel > 0, op.minimum(pixel, n - 1), 0)  # NaN too becomes a pixel
        results.append(
            (ctx.cast(near, dtypes.int64), (near == pixel) | (padding != "zeros"), weight)
        )
    return results


def _grid_sample(ctx: Context, x: Tensor, grid: Tensor) -> Any:
    size = x.shape[2:]
    fits = grid.ndim == x.ndim and (len(grid), grid.shape[-1]) == (len(x), len(size))
    require(fits, f"a grid of {list(grid.shape)} does not suit images of {list(x.shape)}")
    images = fc.reshape(widened(x), (*x.shape[:2], math.prod(size)))
    points = fc.reshape(widened(grid), (len(x), 1, math.prod(grid.shape[1:-1]), len(size)))
    lines = [_grid_taps(ctx, points[..., -1 - axis], n) for axis, n in enumerate(size)]
    if (count := math.prod(map(len, lines))) > _MAX_CORNERS:
        raise UnsupportedError(f"each point draws on {count:,} pixels, more than {_MAX_CORNERS}")
    total: Any = 0
    for corner in itertools.product(*lines):
        position, valid, weight = corner[0]
        for (pixel, inside, factor), n in zip(corner[1:], size[1:], strict=True):
            position, valid, weight = position * n + pixel, valid & inside, weight * factor
        total = total + op.where(valid, op.gather(images, position, axis=2) * weight, 0)
    return ctx.cast(fc.reshape(total, (*x.shape[:2], *grid.shape[1:-1])), x.dtype)


LOWERINGS: dict[str, Lowering] = {
    "GridSample": _grid_sample,
    "Resize": _resize,
    "Upsample": _resize,
}
