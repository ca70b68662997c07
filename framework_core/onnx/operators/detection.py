"""NonMaxSuppression and RoiAlign."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import dtypes
from device_sdk.host.ops import Check
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.detection import roi_align, suppress
from framework_core.onnx.context import Context, Lowering, Value, leave_trace


def _number(given: Value | None, name: str, default: Any) -> Any:
    require(given is None or given.size <= 1, f"{name} must be one value")
    return given.item() if given is not None and given.size else default


def _non_max_suppression(
    ctx: Context,
    boxes: Tensor,
    scores: Tensor,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
) -> Tensor:
    leave_trace()
    fits = scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, "boxes must be [batch, boxes, 4], and scores [batch, classes, boxes]")
    require(ctx["center_point_box"] in (0, 1), "center_point_box must be 0 or 1")
    overlap = _number(iou_threshold, "iou_threshold", 0.0)
    require(0 <= overlap <= 1, f"iou_threshold must be from 0 to 1, not {overlap}")
    boxes, scores = widened(boxes), widened(scores)
    first, second = boxes[..., :2], boxes[..., 2:]
    if ctx["center_point_box"]:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = op.minimum(first, second), op.maximum(first, second)
    threshold = _number(score_threshold, "score_threshold", None)
    admitted = ~op.isnan(scores) if threshold is None else scores > threshold
    scores = op.where(
        admitted, op.maximum(scores, float(dtypes.finfo(scores.dtype).min)), -math.inf
    )
    kept = suppress(low, high, scores, _number(limit, "max_output_boxes_per_class", 0), overlap)
    rows, places = fc.nonzero(kept >= 0)
    return fc.stack([rows // scores.shape[1], rows % scores.shape[1], kept[rows, places]], axis=1)


def _roi_align(ctx: Context, x: Tensor, rois: Tensor, images: Tensor) -> Any:
    require(x.ndim == 4 and x.dtype in dtypes.FLOATS, "X must be images of a float type")
    fits = images.ndim == 1 and rois.shape == (images.shape[0], 4)
    require(fits, "rois must be [regions, 4], and batch_indices [regions]")
    bins, samples = (ctx["output_height"], ctx["output_width"]), ctx["sampling_ratio"]
    require(min(bins) > 0 <= samples, "it needs a positive size, and no negative sampling_ratio")
    if not samples:
        leave_trace()
    corners = widened(rois) * ctx["spatial_scale"]
    # The first choice is what opset 10 does.
    shifted = ctx.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    corners = corners - 0.5 if shifted == "half_pixel" else corners
    sizes = corners[:, 2:] - corners[:, :2]
    sizes = sizes if shifted == "half_pixel" else op.maximum(sizes, 1.0)
    images = op.take(ctx.arange(x.shape[0]), ctx.checked(images, images >= 0, Check.POSITION))
    mode = ctx.choice("mode", "avg", "max")
    return ctx.cast(
        roi_align(widened(x), images, corners[:, :2], sizes, bins, samples, mode), x.dtype
    )


LOWERINGS: dict[str, Lowering] = {"NonMaxSuppression": _non_max_suppression, "RoiAlign": _roi_align}
