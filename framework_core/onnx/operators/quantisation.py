"""Quantised operators, in terms of the catalogue's float and int32 ops."""

import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk import dtypes
from device_sdk.dtypes import DType
from device_sdk.layout import normalise_axis
from framework_core.manipulation import along
from framework_core.onnx.call import Call, Lowering, require
from framework_core.onnx.operators.convolution import convolve
from framework_core.statistics import widened
from framework_core.tensor import Tensor, op


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    """One value, or a vector for that axis, shaped to broadcast. Any other is as it should be."""
    if values.size == 1:
        return fc.reshape(values, ())
    if values.ndim > 1:
        return values
    return values[(..., *[None] * (rank - 1 - normalise_axis(axis, rank)))]


def _parameter(call: Call, values: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point for the whole tensor, for each slice, or for each block."""
    axis, block = call.get("axis", 1), call.get("block_size", 0)
    if not block or values.size == 1:
        require(values.ndim < 2 or values.size == 1, "a scale with several axes needs a block_size")
        return _along(values, axis, x.ndim)
    axis = normalise_axis(axis, x.ndim)
    blocks = -(-x.shape[axis] // block)
    require(values.shape[axis] == blocks, f"it needs parameters for {blocks} blocks")
    return along(
        fc.repeat(values, min(block, x.shape[axis]), axis=axis), axis, slice(x.shape[axis])
    )


def _saturated(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    y, limits = op.round(widened(x)), np.iinfo(dtype)
    y = y if zero is None else y + fc.astype(zero, y.dtype)
    return fc.astype(op.clip(y, float(limits.min), float(limits.max)), dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    wide = fc.astype(x, dtypes.int32)
    return wide if zero is None else wide - _along(fc.astype(zero, dtypes.int32), axis, x.ndim)


def _quantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = (call.get("output_dtype") or fc.uint8) if zero is None else zero.dtype
    precision = call.get("precision") or (
        scale.dtype if scale.dtype in dtypes.FLOATS else dtypes.float32
    )
    ratio = call.cast(x, precision) / call.cast(_parameter(call, scale, x), precision)
    return _saturated(ratio, None if zero is None else _parameter(call, zero, x), dtype)


def _dequantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Any:
    steps = fc.astype(x, dtypes.float32)
    if zero is not None:
        steps = steps - fc.astype(_parameter(call, zero, x), dtypes.float32)
    return call.cast(
        steps * widened(_parameter(call, scale, x)), call.get("output_dtype") or scale.dtype
    )


def _dynamic_quantize(call: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (
        (op.minimum(op.min(x), 0.0), op.maximum(op.max(x), 0.0)) if x.size else (op.sum(x),) * 2
    )
    scale = op.where(low == high, 1.0, (high - low) / 255.0)
    zero = _saturated(-low / scale, None, fc.uint8)
    return _saturated(x / scale, zero, fc.uint8), scale, zero


def _matmul_integer(
    call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def _conv_integer(
    call: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    """In the narrowest float type that holds every sum exactly."""
    exact = dtypes.float32 if math.prod(w.shape[1:]) * 255**2 < 2**24 else dtypes.float64
    images, filters = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    return fc.astype(
        convolve(call, fc.astype(images, exact), fc.astype(filters, exact)), dtypes.int32
    )


def _requantised(sums: Tensor, a: Tensor, b: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """`a` and `b` are the scales of the two factors."""
    scale = widened(a) * widened(b) / _along(widened(y_scale), -2, sums.ndim)
    zero = _along(y_zero, -2, sums.ndim)
    return _saturated(fc.astype(sums, dtypes.float32) * scale, zero, y_zero.dtype)


def _qlinear_matmul(
    call: Call, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor,
    b_zero: Tensor, y_scale: Tensor, y_zero: Tensor,
) -> Tensor:  # fmt: skip
    sums = _matmul_integer(call, a, b, a_zero, b_zero)
    return _requantised(sums, _along(a_scale, -2, 2), _along(b_scale, -1, 2), y_scale, y_zero)


def _qlinear_conv(
    call: Call, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor,
    w_zero: Tensor, y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sums = _conv_integer(call, x, w, x_zero, w_zero)
    sums = sums if bias is None else sums + _along(bias, 1, x.ndim)
    return _requantised(sums, x_scale, _along(w_scale, 1, x.ndim), y_scale, y_zero)


LOWERINGS: dict[str, Lowering] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
