"""What operators do with packed tensors: each is its usual self, on their codes or their values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DType, dtypes
from device_sdk.host.views import normalize_axis
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import trailing
from framework_core.lowering.checks import require
from framework_core.onnx import packing
from framework_core.onnx.context import Context, Lowering, Operator
from framework_core.onnx.operators import quantization
from framework_core.onnx.packed import BITS, PackedTensor
from framework_core.onnx.packing import unpacked
from framework_core.onnx.schemas import MICROSOFT

#: Takes a context, the operator for plain tensors, and the inputs.
Extension = Callable[..., Any]
_QUANTIZE, _DEQUANTIZE = (
    Operator(quantization.LOWERINGS[f"{x}Linear"]) for x in ("Quantize", "Dequantize")
)


def _with(ctx: Context, **attributes: Any) -> Context:
    return replace(ctx, attributes={**ctx.attributes, **attributes})


def _target(ctx: Context) -> Any:
    """The type that an attribute asks for, if any."""
    return ctx.get("to") or ctx.get("output_dtype") or getattr(ctx.get("value"), "dtype", None)


def _moved(ctx: Context, plain: Lowering, *inputs: Any) -> PackedTensor:
    (y,) = plain(ctx, [packing.codes(ctx, x) if isinstance(x, PackedTensor) else x for x in inputs])
    return packing.from_codes(ctx, ctx.tensor(y), inputs[0].dtype)


def _on_values(ctx: Context, plain: Lowering, *inputs: Any) -> Any:
    return tuple(plain(ctx, [unpacked(ctx, x) for x in inputs]))


def _converted(ctx: Context, x: Any, dtype: DType) -> Any:
    if x.dtype == dtype:
        return x
    x = unpacked(ctx, x)
    return packing.packed(ctx, ctx.tensor(x), dtype) if dtype in BITS else ctx.cast(x, dtype)


def _dropout(ctx: Context, plain: Lowering, x: Any, *others: Any) -> Any:
    y, *mask = _on_values(ctx, plain, x, *others)
    return _converted(ctx, y, x.dtype), *mask


def _bit_cast(ctx: Context, plain: Lowering, x: Any) -> Any:
    dtype = ctx["to"]
    old, new = (BITS.get(each, 8 * each.itemsize) for each in (x.dtype, dtype))
    require(old == new, f"{x.dtype} and {dtype} differ in width")
    data = x.data if isinstance(x, PackedTensor) else plain(_with(ctx, to=fc.uint8), [x])[0]
    data = fc.reshape(ctx.tensor(data), -1)
    if dtype in BITS:
        return PackedTensor(data, dtype, x.shape)
    return plain(ctx, [fc.reshape(data, x.shape)])[0]


def _constant_of_shape(ctx: Context, plain: Lowering, shape: Any) -> PackedTensor:
    (codes,) = plain(_with(ctx, value=ctx["value"].view(np.uint8)), [shape])
    return packing.from_codes(ctx, ctx.tensor(codes), ctx["value"].dtype)


def _dequantize(ctx: Context, _: Lowering | None, *inputs: Any) -> Any:
    return _on_values(ctx, _DEQUANTIZE, *inputs)[0]


def _quantize(ctx: Context, _: Lowering | None, x: Any, scale: Any, zero: Any = None) -> Any:
    dtype = _target(ctx) if zero is None else zero.dtype
    given = ctx.tensors([unpacked(ctx, each) for each in (x, scale, zero)], 3)
    if dtype not in BITS:
        return _QUANTIZE(ctx, given)[0]
    if not packing.is_integer(dtype):
        return packing.packed(ctx, quantization.unrounded(ctx, *given), dtype)
    (y,) = _QUANTIZE(_with(ctx, output_dtype=fc.int8), given)
    return packing.packed(ctx, op.clip(y, *packing.limits(dtype)), dtype)


def _matmul(ctx: Context, _: Lowering, *inputs: Any) -> Any:
    rows, columns = (_with(ctx, axis=axis, output_dtype=fc.float32) for axis in (-2, -1))
    y = ctx.op(
        "matmul", _dequantize(rows, None, *inputs[:3]), _dequantize(columns, None, *inputs[3:6])
    )
    return _quantize(_with(rows, precision=fc.float32), None, y, *inputs[6:])


def _rows(ctx: Context, x: Any, indices: Tensor) -> Any:
    """Only the rows that are taken are unpacked, if each starts on a byte."""
    bits = math.prod(x.shape[1:]) * BITS.get(x.dtype, 0)
    if not bits or bits % 8:
        return op.take(ctx.tensor(unpacked(ctx, x)), indices, axis=0)
    data = op.take(fc.reshape(ctx.tensor(x.data), (x.shape[0], bits // 8)), indices, axis=0)
    return PackedTensor(fc.reshape(data, -1), x.dtype, (*indices.shape, *x.shape[1:]))


def _gather_blocks(ctx: Context, _: Lowering, data: Any, given: Any, *qparams: Any) -> Tensor:
    axis, blocked = (normalize_axis(ctx[k], data.ndim) for k in ("gather_axis", "quantize_axis"))
    require(given.dtype in dtypes.SIGNED, "the indices must be int32 or int64")
    indices = op.clip(ctx.tensor(given), -data.shape[axis], data.shape[axis] - 1)
    ctx, inputs = (
        _with(ctx, axis=blocked - data.ndim),
        [x for x in (data, *qparams) if x is not None],
    )
    if axis == 0 != blocked:
        y = _dequantize(ctx, None, *(_rows(ctx, x, indices) for x in inputs))
    else:
        y = op.take(_dequantize(ctx, None, *inputs), indices, axis=axis)
    return op.where(trailing(indices == ctx.tensor(given), data.ndim - 1 - axis), y, 0.0)


_MOVING = "Flatten", "Pad", "Reshape", "Squeeze", "TensorScatter", "Transpose", "Unsqueeze"
EXTENSIONS: dict[str, Extension] = {
    **dict.fromkeys(_MOVING, _moved),
    **dict.fromkeys(("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear"), _dequantize),
    **dict.fromkeys(("IsInf", "IsNaN"), _on_values),
    **dict.fromkeys(("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear"), _quantize),
    "BitCast": _bit_cast,
    "Cast": lambda ctx, _, x: _converted(ctx, x, ctx["to"]),
    "CastLike": lambda ctx, _, x, like: _converted(ctx, x, like.dtype),
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "QLinearMatMul": _matmul,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_blocks,
}


class ExtendedOperator(Operator):
    """One that has an extension, for nodes that take or make a packed tensor."""

    def __call__(self, ctx: Context, inputs: Sequence[Any]) -> Sequence[Any]:
        if _target(ctx) not in BITS and not any(isinstance(x, PackedTensor) for x in inputs):
            return super().__call__(ctx, inputs)
        results = EXTENSIONS[self._kind](ctx, super().__call__, *inputs)
        return results if isinstance(results, tuple) else (results,)
