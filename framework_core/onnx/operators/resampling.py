"""Resize and GridSample. Resize's taps and weights depend only on shapes, and are tables."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.views import normalize_axes
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import trailing
from framework_core.lowering.checks import require
from framework_core.lowering.resampling import filter_taps, grid_sample, resampled
from framework_core.lowering.windows import check_taps
from framework_core.onnx.context import Context, Lowering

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
        y = resampled(x, axis, _ROUNDINGS[rounding](centres).clip(0, n - 1).astype(np.int64))
    else:
        zoom = min(float(scale), 1) if ctx.get("antialias") else 1
        cubic = ctx["cubic_coeff_a"] if ctx["mode"] == "cubic" else None
        only_inside = bool(ctx.get("exclude_outside"))
        y = resampled(x, axis, *filter_taps(centres, n, zoom, cubic, only_inside=only_inside))
    if cropped:
        outside = trailing((centres < 0) | (centres > n - 1), later)
        y = ctx.op("where", outside, np.array(ctx["extrapolation_value"]).astype(y.dtype), y)
    return y


def _resize(
    ctx: Context,
    x: Tensor,
    roi: HostArray | None = None,
    scales: HostArray | None = None,
    sizes: HostArray | None = None,
) -> Any:
    if ctx.version < 11:
        roi, scales = None, np.array(ctx["scales"], np.float32) if ctx.version < 9 else roi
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


def _grid_sample(ctx: Context, x: Tensor, grid: Tensor) -> Tensor:
    mode = ctx.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = ctx.choice("padding_mode", "zeros", "border", "reflection")
    return grid_sample(x, grid, mode.removeprefix("bi"), padding, bool(ctx["align_corners"]))


LOWERINGS: dict[str, Lowering] = {
    "GridSample": _grid_sample,
    "Resize": _resize,
    "Upsample": _resize,
}
