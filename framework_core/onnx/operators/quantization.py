"""Quantised operators. What the catalogue's 8-bit ops do not cover is done in floats or int32."""

from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DType, dtypes
from device_sdk.host.dtypes import BYTES
from device_sdk.host.views import normalize_axis
from framework_core.array_api.manipulation import along
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Value
from framework_core.onnx.operators.windows import convolve


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    """One value, or a vector for that axis, shaped to broadcast. Any other is as it should be."""
    if values.size == 1:
        return fc.reshape(values, ())
    if values.ndim > 1:
        return values
    return values[(..., *[None] * (rank - 1 - normalize_axis(axis, rank)))]


def _parameter(ctx: Context, values: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point for the whole tensor, for each slice, or for each block."""
    axis, block = ctx.get("axis", 1), ctx.get("block_size", 0)
    if not block or values.size == 1:
        require(values.ndim < 2 or values.size == 1, "a scale with several axes needs a block_size")
        return _along(values, axis, x.ndim)
    axis = normalize_axis(axis, x.ndim)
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


def _are_single(*parameters: Tensor | None) -> bool:
    return all(p is None or p.size == 1 for p in parameters)


def _are_vectors(*parameters: Tensor | None) -> bool:
    return all(p is None or p.size == 1 or p.ndim == 1 for p in parameters)


def _is_by_axis(ctx: Context, *parameters: Tensor | None) -> bool:
    """Whether they are for the whole tensor or for each slice, and not for each block."""
    return _are_single(*parameters) or (_are_vectors(*parameters) and not ctx.get("block_size"))


def _in_precision(ctx: Context, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the type in which they are divided."""
    precision = ctx.get("precision") or (
        scale.dtype if scale.dtype in dtypes.FLOATS else dtypes.float32
    )
    return ctx.cast(x, precision), ctx.cast(scale, precision)


def unrounded(ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """What QuantizeLinear rounds to a float type."""
    x, scale = _in_precision(ctx, x, scale)
    ratio: Tensor = x / _parameter(ctx, scale, x)
    return ratio if zero is None else ratio + _parameter(ctx, zero, x)


def _quantize(ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = (ctx.get("output_dtype") or fc.uint8) if zero is None else zero.dtype
    require(dtype in dtypes.INTEGERS, f"the result must be of an integer type, not {dtype}")
    x, scale = _in_precision(ctx, x, scale)
    if dtype in BYTES and x.dtype == dtypes.float32 and _is_by_axis(ctx, scale, zero):
        zero = ctx.tensor(np.zeros((), dtype)) if zero is None else zero
        return op.quantize(x, scale, zero, axis=ctx.get("axis", 1))
    ratio = x / _parameter(ctx, scale, x)
    return _saturated(ratio, None if zero is None else _parameter(ctx, zero, x), dtype)


def _dequantize(ctx: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Any:
    axis = ctx.get("axis", 1)
    if x.dtype in (*BYTES, dtypes.int32) and _is_by_axis(ctx, scale, zero):
        if x.dtype == dtypes.int32 and zero is not None:
            x, zero = x - _along(zero, axis, x.ndim), None
        y = op.dequantize(x, scale, zero, axis=axis)
    else:
        steps = fc.astype(x, dtypes.float32)
        if zero is not None:
            steps = steps - fc.astype(_parameter(ctx, zero, x), dtypes.float32)
        y = steps * widened(_parameter(ctx, scale, x))
    return ctx.cast(y, ctx.get("output_dtype") or scale.dtype)


def _dynamic_quantize(ctx: Context, x: Tensor) -> Any:
    return op.dynamic_quantize(x)


def _matmul_integer(
    ctx: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if _are_single(a_zero) and _are_vectors(b_zero):
        return op.integer_matmul(a, b, a_zero, b_zero)
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def scaled_product(ctx: Context, a: Tensor, b: Tensor, *others: Any) -> Tensor:
    """In float32. `others` are the scales of a and b, then their zero points, then a bias."""
    a_scale, b_scale, a_zero, b_zero, bias = others
    if b.ndim == 2 and _are_single(a_scale, a_zero) and _are_vectors(b_scale, b_zero):
        return op.quantized_linear(a, b, a_zero, b_zero, a_scale, b_scale, bias)
    sums = fc.astype(_matmul_integer(ctx, a, b, a_zero, b_zero), dtypes.float32)
    y: Tensor = sums * (_along(widened(a_scale), -1, 2) * _along(widened(b_scale), -1, 2))
    return y if bias is None else y + bias


def _conv_integer(
    ctx: Context, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Any:
    fill = 0 if x_zero is None else x_zero
    return convolve(ctx, "integer_conv2d", x, w, x_zero, w_zero, fill=fill)


def _qlinear_matmul(ctx: Context, *inputs: Value) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = ctx.tensors(inputs, 8)
    if _are_single(a_scale, a_zero, y_scale, y_zero) and _are_vectors(b_scale, b_zero):
        if b.ndim == 2:
            scales = (a_scale, b_scale, None, None, y_scale, y_zero)
            return op.quantized_linear(a, b, a_zero, b_zero, *scales)
        sums = op.integer_matmul(a, b, a_zero, b_zero)
        y = op.dequantize(sums, _along(widened(a_scale), 0, 1) * widened(b_scale), axis=-1)
        return op.quantize(y, y_scale, y_zero)
    sums = _matmul_integer(ctx, a, b, a_zero, b_zero)
    scale = _along(widened(a_scale), -2, 2) * _along(widened(b_scale), -1, 2)
    ratio = fc.astype(sums, dtypes.float32) * (scale / _along(widened(y_scale), -2, sums.ndim))
    return _saturated(ratio, _along(y_zero, -2, sums.ndim), y_zero.dtype)


def _qlinear_conv(ctx: Context, *inputs: Value | None) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = ctx.tensors(inputs, 9)
    if bias is not None:
        bias = op.dequantize(bias, _along(x_scale, 0, 1) * w_scale)
    others = (x_zero, w_zero, x_scale, w_scale, bias, None, y_scale, y_zero)
    return convolve(ctx, "quantized_conv2d", x, w, *others, fill=x_zero)


LOWERINGS: dict[str, Lowering] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
