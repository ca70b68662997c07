"""Layers, spelled as frameworks export them, which is what compilers look for."""

import math
from typing import Any

from device_sdk import dtypes
from device_sdk.dtypes import Shape
from device_sdk.plugin.onnx._builder import Builder, Wire
from device_sdk.plugin.onnx._rules.elementwise import ACTIVATIONS
from device_sdk.plugin.onnx._rules.rule import SINGLE, Rule, plus

Maybe = Wire | None


def _linear(o: Builder, *operands: Any, activation: str) -> Wire:
    x, weight, bias, residual = operands
    return plus(o, ACTIVATIONS[activation](o, plus(o, o.MatMul(x, weight), bias)), residual)


def _feed_forward(o: Builder, *operands: Any, activation: str) -> Wire:
    hidden = _linear(o, *operands[:3], None, activation=activation)
    return _linear(o, hidden, *operands[3:], activation="none")


def _attention(o: Builder, *operands: Any, scale: float, causal: int) -> Wire:
    query, key, value, mask, residual = operands
    *batch, rows, columns = range(len(key.shape))
    scores = o.MatMul(query, o.transpose(key, (*batch, columns, rows)))
    scores = plus(o, scores if scale == 1 else o.Mul(scores, scale), mask)
    if causal:
        queries = o.Unsqueeze(o.iota(query.shape[-2]), (1,))
        scores = o.Where(o.LessOrEqual(o.iota(key.shape[-2]), queries), scores, -math.inf)
    return plus(o, o.MatMul(o.Softmax(scores, axis=len(query.shape) - 1), value), residual)


def _or_filled(o: Builder, given: Maybe, value: float, like: Wire, axis: int) -> Wire:
    return given or o.expand(o.constant(value, like.dtype), (like.shape[axis],))


def _layer_norm(o: Builder, x: Wire, weight: Maybe, bias: Maybe, *, epsilon: float) -> Wire:
    weight = _or_filled(o, weight, 1, x, -1)
    if x.dtype != dtypes.float64:
        return o.LayerNormalization(x, weight, bias, axis=-1, epsilon=epsilon)
    # The operator keeps its epsilon and its statistics in float32.
    centred = o.Sub(x, o.ReduceMean(x, (-1,)))
    deviation = o.Sqrt(o.Add(o.ReduceMean(o.Mul(centred, centred), (-1,)), epsilon))
    return plus(o, o.Mul(o.Div(centred, deviation), weight), bias)


def _rms_norm(o: Builder, x: Wire, weight: Maybe, *, epsilon: float) -> Wire:
    y = o.Mul(x, o.Div(1, o.Sqrt(o.Add(o.ReduceMean(o.Pow(x, 2), (-1,)), epsilon))))
    return o.Mul(y, weight) if weight else y


def _batch_norm(o: Builder, x: Wire, *others: Any, epsilon: float) -> Wire:
    mean, variance, weight, bias = others
    if x.dtype == dtypes.float64:  # an attribute is a float32
        variance, epsilon = o.Add(variance, epsilon), 0.0
    affine = _or_filled(o, weight, 1, x, 1), _or_filled(o, bias, 0, x, 1)
    return o.BatchNormalization(x, *affine, mean, variance, epsilon=epsilon)


def geometry(
    weight: Wire, *, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> dict[str, Any]:
    """The attributes of a convolution. ONNX lists the padding in the catalogue's order."""
    steps = {"strides": stride, "pads": padding, "dilations": dilation}
    return {"kernel_shape": weight.shape[2:], **steps, "group": groups}


def _conv(o: Builder, x: Wire, weight: Wire, bias: Maybe, **steps: Any) -> Wire:
    return o.Conv(x, weight, bias, **geometry(weight, **steps))


def _fused_conv(o: Builder, *operands: Any, activation: str, **steps: Any) -> Wire:
    return ACTIVATIONS[activation](o, plus(o, _conv(o, *operands[:3], **steps), operands[3]))


def _conv_input_grad(
    o: Builder, grad: Wire, weight: Wire, *, input_size: Any, **steps: Any
) -> Wire:
    def left_over(axis: int) -> Any:
        padded = o.results[0].shape[2 + axis] + sum(steps["padding"][axis::2])
        span = (weight.shape[2 + axis] - 1) * steps["dilation"][axis] + 1
        return padded - span - (grad.shape[2 + axis] - 1) * steps["stride"][axis]

    extra = (left_over(0), left_over(1))
    return o.ConvTranspose(grad, weight, output_padding=extra, **geometry(weight, **steps))


def _max_pool(
    o: Builder, x: Wire, *, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Wire:
    pads = padding
    if any(pad >= size for pad, size in zip(padding, kernel_size * 2, strict=True)):
        # Dilation allows this, but runtimes do not.
        x, pads = o.Pad(x, (0, 0, *padding[:2], 0, 0, *padding[2:]), -math.inf), (0, 0, 0, 0)
    window = {"kernel_shape": kernel_size, "strides": stride, "pads": pads, "dilations": dilation}
    largest = o.MaxPool(x, **window)
    if not o.dialect.keeps_nan:
        return largest
    # ONNX says nothing of NaN here, and runtimes start from the lowest finite number.
    kinds = o.Where(o.IsNaN(x), 2, o.cast(o.Less(-math.inf, x), x.dtype))
    highest = o.MaxPool(kinds, **window)
    largest = o.Where(o.Equal(highest, 0), -math.inf, largest)
    return o.Where(o.Equal(highest, 2), math.nan, largest)


def _avg_pool(
    o: Builder, x: Wire, *, kernel_size: Shape, stride: Shape, padding: Shape, **counting: int
) -> Wire:
    return o.AveragePool(x, kernel_shape=kernel_size, strides=stride, pads=padding, **counting)


RULES: dict[str, Rule] = {
    "matmul": Rule(lambda o, a, b: o.MatMul(a, b), full_axes={1: 2}),
    "linear": Rule(_linear, full_axes={3: 0}),
    "feed_forward": Rule(_feed_forward, full_axes={5: 0}),
    "attention": Rule(_attention, SINGLE, {1: 2, 2: 2, 3: 0, 4: 0}),
    "softmax": Rule(lambda o, x, axis: o.Softmax(x, axis=axis)),
    "log_softmax": Rule(lambda o, x, axis: o.LogSoftmax(x, axis=axis)),
    "layer_norm": Rule(_layer_norm),
    "rms_norm": Rule(_rms_norm, SINGLE),
    "batch_norm": Rule(_batch_norm),
    "conv2d": Rule(_conv),
    "fused_conv2d": Rule(_fused_conv, SINGLE, {3: 0}),
    "conv2d_input_grad": Rule(_conv_input_grad),
    "max_pool2d": Rule(_max_pool),
    "avg_pool2d": Rule(_avg_pool),
}
