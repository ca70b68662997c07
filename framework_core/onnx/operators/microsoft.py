"""The operators of the domain com.microsoft that ONNX Runtime's quantiser writes.

Each is a standard operator between a dequantize and a quantize, which the passes then fuse. The
onnx package has no schemas for them, so those are here too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import framework_core as fc
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.activations import leaky_relu
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Operator
from framework_core.onnx.operators import elementwise, normalization, products, windows
from framework_core.onnx.schemas import INT, INTS, MICROSOFT, schema

_STANDARD = elementwise.LOWERINGS | normalization.LOWERINGS | windows.LOWERINGS | products.LOWERINGS


def _standard(kind: str, ctx: Context, *inputs: Tensor | None) -> Any:
    return Operator(_STANDARD[kind])(ctx, inputs)[0]


def _requantized(
    ctx: Context, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor
) -> Tensor:
    zero = ctx.tensor(np.zeros((), like.dtype)) if zero is None else zero
    return op.quantize(y, scale, zero)


def _floats(*inputs: Any) -> list[Tensor]:
    """From a tensor, its scale and its zero point in turn."""
    require(len(inputs) % 3 == 0, "each input needs a scale and a zero point")
    return [op.dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


def _unary(compute: Callable[[Context, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda ctx, x, x_scale, x_zero, y_scale, y_zero=None: _requantized(
        ctx, compute(ctx, *_floats(x, x_scale, x_zero)), y_scale, y_zero, x
    )


def _binary(kind: str) -> Callable[..., Tensor]:
    def lowering(ctx: Context, *inputs: Any) -> Tensor:
        y_zero = inputs[7] if len(inputs) > 7 else None
        y = _standard(kind, ctx, *_floats(*inputs[:6]))
        return _requantized(ctx, y, inputs[6], y_zero, inputs[0])

    return lowering


def _pool(kind: str) -> Callable[..., Tensor]:
    def pool(ctx: Context, x: Tensor) -> Any:
        if not ctx["channels_last"]:
            return _standard(kind, ctx, x)
        return fc.moveaxis(_standard(kind, ctx, fc.moveaxis(x, -1, 1)), 1, -1)

    return _unary(pool)


def _softmax(ctx: Context, x: Tensor) -> Any:
    return _standard("Softmax", replace(ctx, version=ctx["opset"]), x)


def _concat(ctx: Context, y_scale: Tensor, y_zero: Tensor, *inputs: Any) -> Tensor:
    parts = [op.quantize(x, y_scale, y_zero) for x in _floats(*inputs)]
    return fc.concat(parts, axis=ctx["axis"])


def _where(ctx: Context, condition: Tensor, *inputs: Any) -> Tensor:
    return op.quantize(op.where(condition, *_floats(*inputs[:6])), *inputs[6:])


def _gemm(ctx: Context, *inputs: Tensor | None) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = ctx.tensors(inputs, 9)
    left = op.dequantize(a, a_scale, a_zero)
    right = op.dequantize(b, b_scale, b_zero, axis=0 if ctx["transB"] else 1)
    if c is not None:  # it is added to the integer sums, so alpha scales it too
        c = fc.astype(c, fc.float32) * (fc.reshape(a_scale, ()) * b_scale)
    plain = replace(ctx, attributes={**ctx.attributes, "beta": ctx["alpha"]})
    y = _standard("Gemm", plain, left, right, c)
    return y if y_scale is None else _requantized(ctx, y, y_scale, y_zero, a)


def _on_the_device(lowering: Lowering) -> Lowering:
    return lambda ctx, *inputs: lowering(ctx, *ctx.tensors(inputs, len(inputs)))


_ONE = "x x_scale x_zero_point? y_scale y_zero_point?"
_TWO = "a a_scale a_zero_point? b b_scale b_zero_point? y_scale y_zero_point?"
_GEMM = "a a_scale a_zero_point b b_scale b_zero_point c? y_scale? y_zero_point?"
_WINDOW = {"kernel_shape": (INTS, True), "pads": (INTS, False), "strides": (INTS, False)}
_AVERAGING = {"auto_pad": "NOTSET", "ceil_mode": 0, "count_include_pad": 0, "channels_last": 0}

_TABLE: dict[str, tuple[Lowering, str, dict[str, Any]]] = {
    "QGemm": (_gemm, _GEMM, {"alpha": 1.0, "transA": 0, "transB": 0}),
    "QLinearAdd": (_binary("Add"), _TWO, {}),
    "QLinearAveragePool": (_pool("AveragePool"), _ONE, {**_WINDOW, **_AVERAGING}),
    "QLinearConcat": (_concat, "y_scale y_zero_point inputs*", {"axis": (INT, True)}),
    "QLinearGlobalAveragePool": (_pool("GlobalAveragePool"), _ONE, {"channels_last": 0}),
    "QLinearLeakyRelu": (_unary(lambda ctx, x: leaky_relu(x, ctx["alpha"])), _ONE, {"alpha": 0.01}),
    "QLinearMul": (_binary("Mul"), _TWO, {}),
    "QLinearSigmoid": (_unary(lambda ctx, x: op.sigmoid(x)), _ONE, {}),
    "QLinearSoftmax": (_unary(_softmax), _ONE, {"axis": -1, "opset": (INT, True)}),
    "QLinearWhere": (_where, f"condition {_TWO}", {}),
}

LOWERINGS = {f"{MICROSOFT}.{kind}": _on_the_device(entry[0]) for kind, entry in _TABLE.items()}
SCHEMAS = {name: schema(name, *_TABLE[name.rpartition(".")[2]][1:]) for name in LOWERINGS}
