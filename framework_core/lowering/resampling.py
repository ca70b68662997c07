"""Interpolation. Along an axis of a resized image, the taps and weights are tables."""

import itertools
import math
from typing import Any

import numpy as np

from device_sdk.host import HostArray, UnsupportedError, dtypes
from device_sdk.host.views import with_extent
from framework_core.array_api.conversion import asarray
from framework_core.array_api.creation import full_like
from framework_core.array_api.manipulation import reshape
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, trailing
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import take_grad
from framework_core.lowering.windows import check_taps

_MAX_CORNERS = 256  # each takes ops of its own


def _cubic(distance: Any, a: float, *, near: bool) -> Any:
    """Keys' kernel, for distances up to 1 or from 1 to 2."""
    if near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def filter_taps(
    centres: HostArray, n: int, zoom: float, cubic: float | None, *, only_inside: bool
) -> tuple[HostArray, HostArray]:
    """The pixels, of `n`, that each centre draws on, and their weights.

    The filter is linear, or has the coefficient `cubic`. A `zoom` below 1 widens it.
    """
    reach = math.ceil((1 if cubic is None else 2) / zoom)
    check_taps(2 * reach * len(centres))
    taps = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - centres[:, None]) * zoom
    if cubic is not None:
        near, far = (_cubic(distances, cubic, near=side) for side in (True, False))
        weights = np.select([distances <= 1, distances < 2], [near, far])
    else:
        weights = np.maximum(1 - distances, 0)
    if only_inside:
        weights *= (taps >= 0) & (taps < n)
    totals = weights.sum(1, keepdims=True)
    return taps.clip(0, n - 1).astype(np.int64), weights / np.where(totals == 0, 1, totals)


def resampled(x: Tensor, axis: int, taps: HostArray, weights: HostArray | None = None) -> Tensor:
    """Without weights, there is one tap for each pixel of the result."""
    taken = op.take(x, asarray(taps, device=x.device), axis=axis)
    if weights is None:
        return taken
    factors = asarray(trailing(weights.astype(x.dtype), x.ndim - 1 - axis), device=x.device)
    return op.sum(taken * factors, axes=axis + 1)


def resampled_grad(
    g: Tensor, axis: int, extent: int, taps: HostArray, weights: HostArray | None = None
) -> Tensor:
    """The gradient of an image that had this extent along the axis."""
    shape = with_extent(g.shape, axis, extent)
    if weights is not None:
        factors = asarray(trailing(weights.astype(g.dtype), g.ndim - 1 - axis), device=g.device)
        g = g[(*[slice(None)] * (axis + 1), None)] * factors
    return take_grad(g, asarray(taps, device=g.device), shape, axis)


def _reflected(x: Tensor, low: float, high: float) -> Tensor:
    if low == high:
        return full_like(x, low)
    return high - abs((x - low) % (2 * (high - low)) - (high - low))


def _grid_taps(
    unit: Tensor, n: int, mode: str, padding: str, margin: float
) -> list[tuple[Tensor, Tensor, Any]]:
    """For coordinates in [-1, 1] along one axis: each tap's pixel, its validity and its weight."""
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
        results.append((cast(near, dtypes.int64), (near == pixel) | (padding != "zeros"), weight))
    return results


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """`mode` is nearest, linear or cubic, and `padding` is zeros, border or reflection."""
    size, margin = x.shape[2:], 0 if align_corners else 0.5
    fits = grid.ndim == x.ndim and (len(grid), grid.shape[-1]) == (len(x), len(size))
    require(fits, f"a grid of {list(grid.shape)} does not suit images of {list(x.shape)}")
    images = reshape(widened(x), (*x.shape[:2], math.prod(size)))
    points = reshape(widened(grid), (len(x), 1, math.prod(grid.shape[1:-1]), len(size)))
    lines = [_grid_taps(points[..., -1 - i], n, mode, padding, margin) for i, n in enumerate(size)]
    if (count := math.prod(map(len, lines))) > _MAX_CORNERS:
        raise UnsupportedError(f"each point draws on {count:,} pixels, more than {_MAX_CORNERS}")
    total: Any = 0
    for corner in itertools.product(*lines):
        position, valid, weight = corner[0]
        for (pixel, inside, factor), n in zip(corner[1:], size[1:], strict=True):
            position, valid, weight = position * n + pixel, valid & inside, weight * factor
        total = total + op.where(valid, op.gather(images, position, axis=2) * weight, 0)
    return cast(reshape(total, (*x.shape[:2], *grid.shape[1:-1])), x.dtype)
