"""Non-maximum suppression, and pooling over regions of interest."""

import math
from typing import NamedTuple

import numpy as np

from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.array_api.conversion import asarray
from framework_core.array_api.manipulation import concat, moveaxis, reshape
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, filled, iota
from framework_core.lowering.windows import check_taps

_ROUNDS = 16  # of suppression, between two looks at how many boxes are left
_MAX_TERMS = 1 << 22  # that regions are pooled from at a time


def _survivors(scores: Tensor, width: int) -> Tensor:
    """[rows, width]: where each row's scores are above minus infinity. A row with fewer of them
    is filled up with the position of one that is not."""
    alive, columns = scores > -math.inf, iota(scores.shape[1], scores)
    places = op.where(alive, op.cumsum(cast(alive, dtypes.int64), axis=1) - 1, width)
    dead = op.argmin(scores, axis=1, keepdims=True)
    found = op.copy(dead, shape=(len(scores), width + 1))
    return op.scatter(found, places, columns[None], axis=1)[:, :width]


def suppress(low: Tensor, high: Tensor, scores: Tensor, limit: int, overlap: float) -> Tensor:
    """Greedy non-maximum suppression for scores[images, classes, boxes].

    `low` and `high` are the corners [images, boxes, 2]. A score of minus infinity rules a box out.
    The result is [images * classes, at most limit]: the boxes that are kept, best first, then -1.
    Each round keeps one box of every class, so it needs no sort. It waits for the device.
    """
    images, classes, count = scores.shape
    scores = reshape(scores, (images * classes, count))
    areas = (high[..., 0] - low[..., 0]) * (high[..., 1] - low[..., 1])
    table = concat([moveaxis(low, 2, 0), moveaxis(high, 2, 0), areas[None]])
    table, first = reshape(table, (5, images * count)), iota(len(scores), scores) // classes * count
    boxes, kept = iota(count, scores)[None], [filled(0, (len(scores), 0), scores, dtypes.int64)]
    while scores.size and (wanted := limit + 1 - len(kept)) > 0:
        left = int(op.max(op.sum(cast(scores > -math.inf, dtypes.int64), axes=1)))
        if not left:
            break
        places = _survivors(scores, left)
        scores, boxes = (op.gather(x, places, axis=1) for x in (scores, boxes))
        others = op.take(table, boxes + first[:, None], axis=1)
        for _ in range(min(_ROUNDS, left, wanted)):
            place = op.argmax(scores, axis=1, keepdims=True)
            is_alive = op.gather(scores, place, axis=1) > -math.inf
            kept.append(op.where(is_alive, op.gather(boxes, place, axis=1), -1))
            best = op.gather(others, place[None], axis=2)
            sides = op.relu(op.minimum(others[2:4], best[2:4]) - op.maximum(others[:2], best[:2]))
            shared = sides[0] * sides[1]
            covered = shared / (others[4] + best[4] - shared) > overlap
            scores = op.scatter(op.where(covered, -math.inf, scores), place, -math.inf, axis=1)
    return concat(kept, axis=1)


class _Side(NamedTuple):
    """The regions along one axis of the images."""

    extent: int
    bins: int
    starts: Tensor
    steps: Tensor  # the size of a bin

    def of(self, regions: Tensor | slice) -> "_Side":
        return self._replace(starts=self.starts[regions], steps=self.steps[regions])

    def taps(self, samples: int) -> tuple[Tensor, Tensor]:
        """[regions, bins, 2 * samples]: the two pixels around each sample, and their weights."""
        bins, within = (cast(iota(n, self.steps), self.steps.dtype) for n in (self.bins, samples))
        starts, steps = self.starts[:, None, None], self.steps[:, None, None]
        points = starts + bins[:, None] * steps + (within + 0.5) * steps / samples
        inside, last = (points >= -1) & (points <= self.extent), self.extent - 1
        points = op.where(points > 0, op.minimum(points, last), 0.0)
        before = op.floor(points)
        pixels = concat([before, op.minimum(before + 1, last)], axis=2)
        weights = [op.where(inside, w, 0.0) for w in (1 - (points - before), points - before)]
        return cast(pixels, dtypes.int64), concat(weights, axis=2)


def _pooled(
    pixels: Tensor, images: Tensor, y: _Side, x: _Side, grid: list[int], mode: str
) -> Tensor:
    """[regions, y.bins, x.bins, channels], from pixels[images * height * width, channels]."""
    count, channels, taps = images.shape[0], pixels.shape[1], 4 * grid[0] * grid[1]
    check_taps(y.bins * x.bins * taps)
    if count > (step := max(_MAX_TERMS // (y.bins * x.bins * taps * channels), 1)):
        parts = (slice(start, start + step) for start in range(0, count, step))
        return concat([_pooled(pixels, images[p], y.of(p), x.of(p), grid, mode) for p in parts])
    (rows, row_weights), (columns, column_weights) = y.taps(grid[0]), x.taps(grid[1])
    rows = (rows + images[:, None, None] * y.extent) * x.extent
    shape = count, y.bins, x.bins, taps
    positions = reshape(rows[:, :, None, :, None] + columns[:, None, :, None], shape)
    weights = reshape(row_weights[:, :, None, :, None] * column_weights[:, None, :, None], shape)
    values = op.take(pixels, positions, axis=0)
    if mode == "max":
        return op.max(values * weights[..., None], axes=3)
    return (weights[..., None, :] @ values)[..., 0, :] / (taps // 4)


def roi_align(
    x: Tensor,
    images: Tensor,
    starts: Tensor,
    sizes: Tensor,
    bins: tuple[int, int],
    samples: int,
    mode: str,
) -> Tensor:
    """Pools x[images, channels, height, width] over regions whose `starts` and `sizes` are (x, y).

    A bin has `samples` samples along each axis. With 0 it has one for each pixel, and the function
    waits for the device to tell how many. The mode "avg" gives their mean, and "max" the largest of
    the weighted pixels that they are interpolated from.
    """
    count, channels = images.shape[0], x.shape[1]
    if not count or not x.size:
        return filled(0, (count, channels, *bins), x)
    pixels = reshape(moveaxis(x, 1, 3), (x.shape[0] * x.shape[2] * x.shape[3], channels))
    sides = [
        _Side(x.shape[2 + i], n, starts[:, 1 - i], sizes[:, 1 - i] / n) for i, n in enumerate(bins)
    ]
    if samples:
        return moveaxis(_pooled(pixels, images, sides[0], sides[1], [samples] * 2, mode), 3, 1)
    grids = np.stack([op.ceil(side.steps).numpy() for side in sides], 1)
    if not np.isfinite(grids).all():
        raise InvalidArgumentError("the regions must be finite")
    y = filled(0, (count, *bins, channels), x)
    for grid in np.unique(grids[(grids > 0).all(1)], axis=0):
        group = asarray(np.flatnonzero((grids == grid).all(1)), device=x.device)
        part = _pooled(
            pixels, images[group], sides[0].of(group), sides[1].of(group), [*map(int, grid)], mode
        )
        op.scatter(y, group[:, None, None, None], part, axis=0, out=y)
    return moveaxis(y, 3, 1)
