"""Interpolation, one axis after another."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from device_sdk.host import HostArray, Shape, dtypes
from framework_core.bridges.paddle.kernels.common import channels_first, in_order
from framework_core.bridges.paddle.kernels.table import Group, lowers
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.lowering.resampling import filter_taps, resampled, resampled_grad

_KERNELS = [f"{x}_interp" for x in ("nearest", "linear", "bilinear", "trilinear", "bicubic")]
_GIVEN = "size_tensor extents scale_tensor"
_HOW = "order depth height width scales method aligns_corners align_mode"


def _numbers(x: Tensor) -> list[Any]:
    numbers: list[Any] = np.ravel(x.numpy()).tolist()
    return numbers


def _scales(rank: int, how: Group) -> list[float]:
    """They are 0 where the size is given instead."""
    scales = list(how.scales) if how.scale_tensor is None else _numbers(how.scale_tensor)
    if how.extents or not scales:
        return [0.0] * rank
    require(min(scales) > 0, f"interpolate: the scales must be positive, not {scales}")
    return scales * rank if len(scales) == 1 else scales


def _size(before: Shape, how: Group) -> Shape:
    if how.extents:
        return tuple(_numbers(x)[0] for x in how.extents)
    if how.size_tensor is not None:
        return tuple(_numbers(how.size_tensor))
    if all(scales := _scales(len(before), how)):
        return tuple(int(n * scale) for n, scale in zip(before, scales, strict=True))
    return (how.depth, how.height, how.width)[-len(before) :]


def _taps(n: int, count: int, scale: float, how: Group) -> tuple[HostArray, HostArray | None]:
    """The positions are rounded as on Paddle's CPU, which decides what is nearest on a boundary."""
    if count == 1 and (how.aligns_corners or how.method not in ("linear", "trilinear")):
        ratio = 0.0
    elif how.aligns_corners:
        ratio = (n - 1) / (count - 1)
    else:
        ratio = 1 / scale if scale else n / count
    if how.method == "nearest":
        places = np.float32(ratio) * np.arange(count, dtype=np.float32)
        return (places + 0.5 * how.aligns_corners).astype(np.int64).clip(0, n - 1), None
    is_cubic = how.method == "bicubic"
    shift = 0 if how.aligns_corners or (how.align_mode and not is_cubic) else 0.5
    centres = ratio * (np.arange(count) + shift) - shift
    return filter_taps(centres, n, 1, -0.75 if is_cubic else None, only_inside=False)


def _tables(before: Shape, after: Shape, how: Group) -> Iterator[tuple[int, Any]]:
    fits = len(before) == len(after) and min(*before, *after) > 0
    require(fits, f"interpolate: an image of {list(before)} cannot become {list(after)}")
    scales = _scales(len(before), how)
    for axis in range(len(before)) if before != after else ():
        yield 2 + axis, _taps(before[axis], after[axis], scales[axis], how)


@lowers(" ".join(_KERNELS), dtypes.FLOATS, f"{_GIVEN} {_HOW}", wide=True)
def _interpolate(x: Tensor, how: Group) -> Any:
    x = channels_first(x, how.order)
    for axis, table in _tables(x.shape[2:], _size(x.shape[2:], how), how):
        x = resampled(x, axis, *table)
    return in_order(x, how.order)


@lowers(" ".join(f"{x}_grad" for x in _KERNELS), dtypes.FLOATS, f"{_GIVEN} g {_HOW}", wide=True)
def _interpolate_grad(x: Tensor, how: Group) -> Any:
    shape, g = channels_first(x, how.order).shape, channels_first(how.g, how.order)
    for axis, table in _tables(shape[2:], g.shape[2:], how):
        g = resampled_grad(g, axis, shape[axis], *table)
    return in_order(g, how.order)
