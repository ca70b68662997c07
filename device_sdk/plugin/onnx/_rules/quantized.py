"""Ops on 8-bit integers. A layer is an integer product that is scaled, or else a QDQ pattern."""

import math
from typing import Any

from device_sdk import dtypes
from device_sdk.plugin.onnx._builder import Builder, Wire
from device_sdk.plugin.onnx._rules.elementwise import ACTIVATIONS
from device_sdk.plugin.onnx._rules.layers import Maybe, geometry
from device_sdk.plugin.onnx._rules.rule import UNCHANGED, Rule, plus
from device_sdk.symbolic.integers import same


def _is_single(x: Wire) -> bool:
    return same(math.prod(x.shape), 1)


def _parameters(o: Builder, scale: Wire, zero: Maybe) -> list[Maybe]:
    """Both 0-d, or both with one element for each channel."""
    shape = next((x.shape for x in (scale, zero) if x and not _is_single(x)), ())
    return [x and (o.expand(x, shape) if shape else o.reshape(x, ())) for x in (scale, zero)]


def _quantize(o: Builder, x: Wire, scale: Wire, zero: Maybe, *, axis: int) -> Wire:
    if o.dialect.keeps_nan and not o.dialect.qdq:  # which would hide the pattern
        x = o.Where(o.IsNaN(x), 0, x)
    parameters = _parameters(o, scale, zero or o.constant(0, "int8"))
    return o.QuantizeLinear(x, *parameters, axis=axis)


def _dequantize(o: Builder, x: Wire, scale: Wire, zero: Maybe, *, axis: int) -> Wire:
    return o.DequantizeLinear(x, *_parameters(o, scale, zero), axis=axis)


def _by_filter(o: Builder, x: Wire) -> Wire:
    return o.reshape(x, (math.prod(x.shape), 1, 1))


def _product(o: Builder, a: Wire, b: Wire, a_zero: Maybe, b_zero: Maybe, **steps: Any) -> Wire:
    def sums(factor: Wire, zero: Maybe) -> Wire:
        zeros = a_zero or (zero and o.constant(0, a.dtype)), zero  # some compilers allow no gap
        if steps:
            return o.ConvInteger(a, factor, *zeros, **geometry(b, **steps))
        return o.MatMulInteger(a, factor, *zeros)

    if b_zero is None or _is_single(b_zero):
        return sums(b, b_zero and o.reshape(b_zero, ()))
    if not steps and len(b.shape) == 2:
        return sums(b, b_zero)
    # Runtimes differ on a zero point for each channel of a stack or of a convolution.
    zeros = o.reshape(b_zero, (*b_zero.shape, 1, 1, 1)) if steps else b_zero
    return o.Sub(sums(b, None), sums(o.expand(zeros, b.shape), None))


def _layer(o: Builder, *operands: Any, activation: str, **steps: Any) -> Wire:
    x, weight, x_zero, weight_zero, x_scale, weight_scale, bias, residual, *out = operands
    if o.dialect.qdq:
        a = _dequantize(o, x, x_scale, x_zero, axis=0)
        b = _dequantize(o, weight, weight_scale, weight_zero, axis=0 if steps else 1)
        y = o.Conv(a, b, **geometry(weight, **steps)) if steps else o.MatMul(a, b)
    else:
        sums = o.cast(_product(o, *operands[:4], **steps), dtypes.float32)
        y = o.Mul(sums, o.Mul(x_scale, _by_filter(o, weight_scale) if steps else weight_scale))
    y = plus(o, y, _by_filter(o, bias) if bias and steps else bias)
    y = plus(o, ACTIVATIONS[activation](o, y), residual)
    return _quantize(o, y, *out, axis=0) if out[0] else y


_LAYER = Rule(_layer, UNCHANGED, {3: 0, 5: 0, 6: 0, 7: 0})

RULES: dict[str, Rule] = {
    "quantize": Rule(_quantize, UNCHANGED, {1: 0, 2: 0}),
    "dequantize": Rule(_dequantize, UNCHANGED, {1: 0, 2: 0}),
    "integer_matmul": Rule(_product, UNCHANGED, {3: 0}),
    "integer_conv2d": Rule(_product, UNCHANGED, {3: 0}),
    "quantized_linear": _LAYER,
    "quantized_conv2d": _LAYER,
}
