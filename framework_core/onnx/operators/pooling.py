"""Pooling of any rank: by the catalogue's ops where they fit, and else one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError, dtypes
from device_sdk.host.dtypes import BYTES
from device_sdk.host.ops import Check
from framework_core.array_api.statistics import widened
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Call, Lowering, require
from framework_core.onnx.operators import windows
from framework_core.onnx.operators.windows import Axis


def _axes(call: Call, x: Tensor) -> list[Axis]:
    return windows.sliding_axes(call, x.shape[2:], call["kernel_shape"])


def _all_hold_pixels(axes: Sequence[Axis]) -> bool:
    return all(map(Axis.always_holds_pixels, axes))


def _planar(
    pool: Callable[..., Tensor], x: Tensor, axes: Sequence[Axis], **keywords: Any
) -> Tensor:
    kernel = (1, *(axis.kernel for axis in axes))[-2:]
    if len(axes) == 2:
        return pool(x, kernel_size=kernel, **keywords)
    return pool(x[:, :, None], kernel_size=kernel, **keywords)[:, :, 0]


def _numbered(call: Call, x: Tensor) -> Tensor:
    """Each element's position, with an image's pixels counted in the storage order."""
    positions = call.arange(x.size)
    if not call["storage_order"]:
        return fc.reshape(positions, x.shape)
    columns = fc.reshape(positions, (*x.shape[:2], *x.shape[:1:-1]))
    return fc.permute_dims(columns, (0, 1, *range(x.ndim - 1, 1, -1)))


def _max_pool(call: Call, x: Tensor) -> Any:
    axes = _axes(call, x)
    require(_all_hold_pixels(axes), "a window holds only padding")
    if len(axes) <= 2 and x.dtype in dtypes.FLOATS and call.output_count == 1:
        return _planar(op.max_pool2d, x, axes, **windows.planar(axes))
    if len(axes) <= 2 and x.dtype in BYTES and call.output_count == 1:  # exact, and much faster
        return call.cast(_max_pool(call, call.cast(x, dtypes.float32)), x.dtype)
    results = [x, _numbered(call, x)] if call.output_count > 1 else [x]
    # The last axis goes first, so that the first of equal pixels wins.
    for position, axis in reversed(list(enumerate(axes, 2))):
        taps, inside = axis.taps(), axis.inside()
        # A tap on padding reads the window's first pixel once more.
        taps = np.where(inside, taps, np.take_along_axis(taps, inside.argmax(1)[:, None], 1))
        results = [call.op("take", t, taps, axis=position) for t in results]
        best = op.argmax(results[0], axis=position + 1, keepdims=True)
        results = [fc.squeeze(op.gather(t, best, axis=position + 1), position + 1) for t in results]
    return tuple(results)


def _sums(call: Call, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    for position, axis in enumerate(axes, 2):
        x = op.sum(windows.unfolded(call, x, position, axis), axes=position + 1)
    return x


def _average_pool(call: Call, x: Tensor) -> Any:
    axes, with_pads = _axes(call, x), bool(call["count_include_pad"])
    dilated, overhangs = any(a.dilation > 1 for a in axes), any(a.overhang for a in axes)
    # ONNX Runtime and PyTorch never count the overhang, and ONNX's own evaluator does. With
    # dilations, which PyTorch lacks, there is no telling which a model means.
    if dilated and with_pads and overhangs:
        raise UnsupportedError(
            "runtimes disagree on whether count_include_pad covers a dilated window's overhang "
            "under ceil_mode: state the pads instead"
        )
    plain = not (dilated or (with_pads and overhangs))
    if len(axes) <= 2 and plain and _all_hold_pixels(axes):
        steps = {name: windows.planar(axes)[name] for name in ("stride", "padding")}
        return _planar(op.avg_pool2d, x, axes, count_include_pad=with_pads, **steps)
    y = _sums(call, widened(x), axes)
    for position, axis in enumerate(axes, 2):
        counted = axis.taps() < axis.extent + axis.after if with_pads else axis.inside()
        counts = counted.sum(1).astype(y.dtype)
        y = call.op("divide", y, windows.trailing(counts, x.ndim - 1 - position))
    return call.cast(y, x.dtype)


def _norm(call: Call, x: Tensor, add_up: Callable[[Tensor], Tensor]) -> Any:
    p = float(call["p"])
    require(p > 0, "p must be positive")
    return call.cast(add_up(abs(widened(x)) ** p) ** (1 / p), x.dtype)


def _lp_pool(call: Call, x: Tensor) -> Any:
    return _norm(call, x, lambda powers: _sums(call, powers, _axes(call, x)))


def _over_images(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x, axes=tuple(range(2, x.ndim)), keepdims=True)


def _max_unpool(call: Call, x: Tensor, indices: Tensor, shape: HostArray | None = None) -> Tensor:
    axes = windows.stated_axes(call, x.shape[2:], call["kernel_shape"])
    size = [(a.extent - 1) * a.stride + a.kernel - a.before - a.after for a in axes]
    extents = call.ints(shape) or (*x.shape[:2], *size)
    indices = call.checked(indices, indices >= 0, Check.POSITION)
    zeros = fc.zeros(math.prod(extents), dtype=x.dtype, device=x.device)
    return fc.reshape(op.scatter(zeros, fc.reshape(indices, -1), fc.reshape(x, -1)), extents)


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda call, x: _over_images(op.mean, call.tensor(x)),
    "GlobalLpPool": lambda call, x: _norm(call, call.tensor(x), lambda y: _over_images(op.sum, y)),
    "GlobalMaxPool": lambda call, x: _over_images(op.max, call.tensor(x)),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
