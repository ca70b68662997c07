"""Products of 8-bit operands with exact int32 sums, and the layers that scale those sums."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import BYTES, DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import convolution, products, rules
from device_sdk.ops.bounds import Bound, Precision, underflow
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import Labels, einsum
from device_sdk.ops.quantization import (
    FOR_INFERENCE,
    along,
    as_float32,
    check_dtype,
    draw_bytes,
    draw_scales,
    per_channel,
    saturated,
    single,
)
from device_sdk.ops.sampling import Draw, Sample

# The geometry is that of the float ops, whose rules see the 8-bit operands as float32.


def _as_floats(rule: Callable[..., Signature], *operands: Layout | None, **keywords: Any) -> Any:
    """What a float op's rule makes of these shapes and strides, with the operands' own dtypes."""
    floats = [x and Layout(dtypes.float32, x.shape, x.strides) for x in operands]
    signature = rule(*floats, **keywords)
    pairs = zip(operands, signature.inputs, strict=True)
    inputs = [x and view and Layout(x.dtype, view.shape, view.strides) for x, view in pairs]
    return dataclasses.replace(signature, inputs=inputs)


def _zero_points(names: str, operands: Sequence[Any], channels: int) -> list[Layout | None]:
    x, weight, x_zero, weight_zero = operands[:4]
    first, second = names.split()
    for name, factor, zero in ((first, x, x_zero), (second, weight, weight_zero)):
        check_dtype(factor, name, BYTES)
        if zero is not None:
            check_dtype(zero, f"{name}_zero", (factor.dtype,))
    return [
        x_zero and single(x_zero, f"{first}_zero"),
        weight_zero and per_channel(weight_zero, f"{second}_zero", channels),
    ]


def _matmul_rule(*operands: Any) -> Signature:
    product = _as_floats(products.matmul_rule, *operands[:2])
    shape = product.outputs[0].shape
    inputs = [*product.inputs, *_zero_points("a b", operands, shape[-1])]
    return Signature(inputs, [Layout(dtypes.int32, shape)], {}, product.result_shape)


def _matmul_labels(ranks: Sequence[int], rank: int) -> Labels:
    product = products.matmul_labels(ranks, rank)
    return Labels([*product.operands, [None], ["n" if ranks[1] > 1 else None]], product.result)


def _conv_rule(*operands: Any, **geometry: Any) -> Signature:
    product = _as_floats(convolution.forward_rule, *operands[:2], None, **geometry)
    shape = product.outputs[0].shape
    inputs = [*operands[:2], *_zero_points("x weight", operands, shape[1])]
    return Signature(inputs, [Layout(dtypes.int32, shape)], product.attributes)


def _scaling(
    shape: Shape, operands: Sequence[Any], residual: Any
) -> tuple[list[Any], list[Layout]]:
    """The last six operands of a layer, and its output."""
    x_scale, weight_scale, bias, _, out_scale, out_zero = operands[4:]
    if (out_scale is None) != (out_zero is None):
        raise InvalidArgumentError("out_scale and out_zero go together")
    if out_zero is not None:
        check_dtype(out_zero, "out_zero", BYTES)
    return [
        single(as_float32(x_scale, "x_scale"), "x_scale"),
        per_channel(as_float32(weight_scale, "weight_scale"), "weight_scale", shape[1]),
        bias and per_channel(as_float32(bias, "bias"), "bias", shape[1]),
        residual,
        out_scale and single(as_float32(out_scale, "out_scale"), "out_scale"),
        out_zero and single(out_zero, "out_zero"),
    ], [Layout(out_zero.dtype if out_zero else dtypes.float32, shape)]


def _linear_rule(*operands: Any, activation: str = "none") -> Signature:
    residual = operands[_RESIDUAL] and as_float32(operands[_RESIDUAL], "residual")
    layer = _as_floats(products.layers_rule, *operands[:2], None, residual, activation=activation)
    shape = layer.outputs[0].shape
    zeros = _zero_points("x weight", operands, shape[1])
    rest, out = _scaling(shape, operands, layer.inputs[3])
    dense = tuple(position and _RESIDUAL for position in layer.dense)
    inputs = [*layer.inputs[:2], *zeros, *rest]
    return Signature(inputs, out, layer.attributes, layer.result_shape, dense)


def _conv_layer_rule(*operands: Any, activation: str = "none", **geometry: Any) -> Signature:
    product = _conv_rule(*operands, **geometry)
    shape, residual = product.outputs[0].shape, operands[_RESIDUAL]
    residual = residual and rules.view(as_float32(residual, "residual"), dtypes.float32, shape)
    rest, out = _scaling(shape, operands, residual)
    attributes = {**product.attributes, **products.activation_attribute(activation)}
    return Signature([*product.inputs, *rest], out, attributes)


# References. Doubles hold every sum exactly, and NumPy multiplies them far faster than integers.


def _centred(x: HostArray, zero: HostArray | None, axis: int) -> Any:
    return x.astype(np.float64) - (0 if zero is None else along(zero, axis, x.ndim))


def _wrapped(sums: Any) -> HostArray:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def _matmul(a: HostArray, b: HostArray, a_zero: Any, b_zero: Any) -> HostArray:
    return _wrapped(_centred(a, a_zero, 0) @ _centred(b, b_zero, b.ndim - 1))


def _conv(x: HostArray, weight: HostArray, x_zero: Any, weight_zero: Any, **geometry: Any) -> Any:
    factors = _centred(x, x_zero, 0), _centred(weight, weight_zero, 0)
    return _wrapped(convolution.forward(*factors, None, **geometry))


class _Layer:
    """A layer's call in double precision, up to its float result."""

    def __init__(self, *operands: Any, activation: str, **geometry: Any) -> None:
        x_scale, weight_scale, bias, residual, self.out_scale, self.out_zero = operands[4:]
        sums = _conv(*operands[:4], **geometry) if geometry else _matmul(*operands[:4])
        self.scales = [x_scale, along(weight_scale, 1, sums.ndim)]
        self.step = self.scales[0] * self.scales[1]
        bias = 0.0 if bias is None else along(bias, 1, sums.ndim)
        self.terms: list[Any] = [sums * self.step, bias, 0.0 if residual is None else residual]
        self.activation = activation
        self.y = products.ACTIVATIONS[activation](self.terms[0] + bias) + self.terms[2]

    def rounded(self, y: Any) -> Any:
        if self.out_zero is None:
            return y
        return saturated(y / self.out_scale, self.out_zero, self.out_zero.dtype)

    def is_exact(self) -> Any:
        """Where float32 holds every value on the way to the integer, in whatever order."""
        exact: Any = self.activation in ("none", "relu")
        for scale in (*self.scales, self.out_scale):
            exact = exact & (np.frexp(scale)[0] == 0.5)
        for term in self.terms[1:]:
            exact = exact & (term % self.step == 0)
        reach = sum(map(np.abs, self.terms)) + 256 * self.out_scale
        return exact & (reach < 2**24 * np.minimum(self.step, self.out_scale))


def _layer(*operands: Any, **attributes: Any) -> Any:
    layer = _Layer(*operands, **attributes)
    return layer.rounded(layer.y)


def _layer_error(p: Precision, result: HostArray, *operands: Any, **attributes: Any) -> Any:
    layer = _Layer(*operands, **attributes)
    # Up to six roundings, GELU's own error and its slope of 1.13, and then the division.
    relative = (24 if layer.activation.startswith("gelu") else 8) * p.compute
    error: Any = relative * sum(map(np.abs, layer.terms)) + underflow(p)
    if layer.out_zero is None:
        return error
    error = error + 256 * p.compute * layer.out_scale  # a kernel may add out_zero as a float
    error = np.where(layer.is_exact() | ~np.isfinite(layer.y), 0, error)
    ends = [layer.rounded(layer.y + sign * error).astype(np.float64) for sign in (-1, 1)]
    return np.maximum(*(np.abs(end - result) for end in ends))


# Decompositions.


def _centred_parts(o: Any, x: Any, zero: Any, axis: int) -> Any:
    wide = o.cast(x, dtype=dtypes.int32)
    return wide if zero is None else o.subtract(wide, along(zero, axis, len(x.shape)))


def _matmul_parts(o: Any, a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    return o.matmul(_centred_parts(o, a, a_zero, 0), _centred_parts(o, b, b_zero, len(b.shape) - 1))


def _conv_parts(o: Any, x: Any, weight: Any, x_zero: Any, weight_zero: Any, **geometry: Any) -> Any:
    factors = _centred_parts(o, x, x_zero, 0), _centred_parts(o, weight, weight_zero, 0)
    return convolution.forward_parts(o, *factors, None, **geometry)


def _layer_parts(o: Any, *operands: Any, activation: str, **geometry: Any) -> Any:
    x_scale, weight_scale, bias, residual, out_scale, out_zero = operands[4:]
    # A kernel that declines to requantise, or declines the residual, still does the rest.
    layer = o.quantized_conv2d if geometry else o.quantized_linear
    if out_zero is not None:
        y = layer(*operands[:8], activation=activation, **geometry)
        return o.quantize(y, out_scale, out_zero)
    if residual is not None:
        return o.add(layer(*operands[:7], activation=activation, **geometry), residual)
    sums = (o.integer_conv2d if geometry else o.integer_matmul)(*operands[:4], **geometry)
    y = o.dequantize(sums, o.multiply(x_scale, weight_scale), axis=1)
    y = y if bias is None else o.add(y, along(bias, 1, len(y.shape)))
    return y if activation == "none" else getattr(o, activation)(y)


# Samples.


def _draw_factors(
    draw: Draw, shapes: Sequence[Shape], channels: int, dtype: DType, *, slight: bool = False
) -> list[Any]:
    """Two factors and their zero points. `slight` factors stay close to those."""
    kinds = (dtype, draw.in_turn((BYTES[0], BYTES[0], BYTES[1])))
    per_tensor = slight or draw.choice((False, False, True))
    factors, zeros = [], []
    extents = ((), () if per_tensor else (channels,))
    for shape, kind, extent in zip(shapes, kinds, extents, strict=True):
        limits, absent = np.iinfo(kind), draw.choice((True, False, False, False))
        values, zero = draw_bytes(draw, shape, kind), draw_bytes(draw, extent, kind)
        if slight:
            near = draw.rng.integers(-2, 3, shape) + (0 if absent else zero)
            values = np.clip(near, limits.min, limits.max).astype(kind)
        elif draw.values == "stress":  # products as large as can be, all of one sign
            inward = [draw.rng.integers(0, 4, each) for each in (shape, extent)]
            values, zero = limits.max - inward[0], limits.min + inward[1]
            values, zero = np.asarray(values, kind), np.asarray(zero, kind)
        factors.append(values)
        zeros.append(None if absent else zero)
    return [*factors, *zeros]


def _draw_matrices(draw: Draw, batch: Shape = ()) -> tuple[list[Shape], Shape, dict[str, Any]]:
    """The factors' shapes, the output's, and the keywords."""
    m, k, n = products.matrix_extents(draw)
    if draw.values == "stress" and draw.sizes == "long":  # sums far past what float32 holds
        m, k, n = min(m, 19), draw.choice((4099, 6151)), min(n, 35)
    elif draw.sizes == "small" and draw.flag():
        m = n  # so that the extent does not give the channels' axis away
    return [(*batch, m, k), (*batch, k, n)], (m, n), {}


def _draw_images(draw: Draw) -> tuple[list[Shape], Shape, dict[str, Any]]:
    _, x, weight, out, keywords = convolution.draw_layer(draw)
    if draw.values == "stress" and draw.sizes == "long":
        depth = draw.choice((1025, 1091, 2049))
        x, weight = (1, depth, 3, 3), (3, depth, 2, 2)
        out, keywords = (1, 3, 3, 3), {"padding": (1, 0, 0, 1)}
    return [x, weight], out, keywords


def _matmul_sample(draw: Draw, dtype: DType) -> Sample:
    shapes, out, _ = _draw_matrices(draw, draw.batch())
    return Sample(_draw_factors(draw, shapes, out[1], dtype))


def _conv_sample(draw: Draw, dtype: DType) -> Sample:
    shapes, out, keywords = _draw_images(draw)
    return Sample(_draw_factors(draw, shapes, out[1], dtype), keywords)


def _layer_sample(draw: Draw, dtype: DType, shapes: list[Shape], out: Shape, keywords: Any) -> Any:
    kind = draw.in_turn(("float", "ties", "requantised", "float", "requantised"))
    factors = _draw_factors(draw, shapes, out[1], dtype, slight=kind == "ties")
    extent = draw.choice(((), out[1:2], out[1:2]))
    terms = max(math.prod(shapes[1]) // max(out[1], 1), 1)
    x_scale: Any
    if kind == "ties":  # powers of two, so that nothing is rounded before the last step
        activation = draw.choice(("none", "relu"))
        x_scale, weight_scale = 0.25, np.exp2(draw.rng.integers(-4, -2, extent))
        out_scale = 2.0 ** (math.ceil(math.log(terms, 64)) - 4)
        bias, residual = (draw.rng.integers(-9, 10, shape) / 32 for shape in (out[1:2], out))
    else:  # results of about 1, where the activations bend
        activation = draw.in_turn(list(products.ACTIVATIONS))
        x_scale = draw_scales(draw, ())
        weight_scale = draw.rng.uniform(0.5, 2, extent) / (x_scale * 1e4 * math.sqrt(terms))
        weight_scale = weight_scale * draw.rng.choice((1, 1, 1, -1), extent)  # as batch norm does
        out_scale = np.exp2(draw.rng.uniform(-9, -5))  # so that some results saturate
        bias, residual = (draw.array(shape, dtypes.float32, tame=True) for shape in (out[1:2], out))
    optional = [draw.choice((None, bias, bias)), draw.choice((None, residual))]
    floats = [x_scale, weight_scale, *optional, None if kind == "float" else out_scale]
    out_zero = None if kind == "float" else draw_bytes(draw, (), draw.choice((BYTES[0], *BYTES)))
    floats = [x if x is None else np.asarray(x, np.float32) for x in floats]
    return Sample([*factors, *floats, out_zero], {**keywords, "activation": activation})


_LAYER_INPUTS = named(
    "x weight x_zero? weight_zero? x_scale weight_scale bias? residual? out_scale? out_zero?"
)
_RESIDUAL = [spec.name for spec in _LAYER_INPUTS].index("residual")
_LAYER_BOUND = Bound(
    2,
    _layer_error,
    "8 eps (|scaled sums| + |bias| + |residual|), or 24 eps with a GELU; an "
    "8-bit output may be off by the steps that so much can move it",
    signed_zeros=False,
    requantizes=True,
)
_product = partial(OpDef, dtypes=BYTES, zero_gradient=True)
_quantized = partial(
    OpDef,
    inputs=_LAYER_INPUTS,
    dtypes=BYTES,
    reference=_layer,
    bound=_LAYER_BOUND,
    decomposition=_layer_parts,
    no_gradient=FOR_INFERENCE,
)
_FACTORS = (
    " Each factor is int8 or uint8, and its zero point has the same dtype, or is absent and 0. The "
    "sums are exact: nothing saturates, and past int32 they wrap."
)

OPS = (
    _product(
        name="integer_matmul",
        doc="(a[..., m, k] - a_zero) @ (b[..., k, n] - b_zero[n]) as int32, with a 0-d a_zero. a, "
        "b and the output have the same leading axes, if any." + _FACTORS,
        inputs=named("a b a_zero? b_zero?"),
        rule=_matmul_rule,
        reference=_matmul,
        sample=_matmul_sample,
        decomposition=_matmul_parts,
        labels=_matmul_labels,
    ),
    _product(
        name="integer_conv2d",
        doc="conv2d(x - x_zero, weight - weight_zero[f]) as int32, with a 0-d x_zero. So the "
        "padding of x holds x_zero." + _FACTORS,
        inputs=_LAYER_INPUTS[:4],
        attributes=convolution.ATTRIBUTES,
        defaults=convolution.DEFAULTS,
        rule=_conv_rule,
        reference=_conv,
        sample=_conv_sample,
        decomposition=_conv_parts,
        labels=convolution.labels("nc.. fc.. . f -> nf.."),
    ),
    _quantized(
        name="quantized_linear",
        doc="y = activation(integer_matmul(x[m, k], weight[k, n], x_zero, weight_zero[n]) * "
        "x_scale * weight_scale[n] + bias[n]) + residual[m, n], with the activations of linear. "
        "Floats are float32, weight_scale may be negative, and the other scales are 0-d. The "
        "output is y, or with out_scale and out_zero it is quantize(y, out_scale, out_zero). A "
        "kernel may combine the scales in any order, so a value very near a tie may round either "
        "way. With scales that are powers of two a tie is exact, and must go to even before "
        "out_zero is added.",
        attributes={"activation": "string"},
        rule=_linear_rule,
        sample=lambda draw, dtype: _layer_sample(draw, dtype, *_draw_matrices(draw)),
        labels=einsum("*. .n . n . n n *n . . -> *n"),
    ),
    _quantized(
        name="quantized_conv2d",
        doc="quantized_linear with integer_conv2d as its product. weight_zero, weight_scale and "
        "bias have one element for each filter, and residual has the shape of the output.",
        attributes={**convolution.ATTRIBUTES, "activation": "string"},
        defaults=convolution.DEFAULTS,
        rule=_conv_layer_rule,
        sample=lambda draw, dtype: _layer_sample(draw, dtype, *_draw_images(draw)),
        labels=convolution.labels("n... f... . f . f f nf.. . . -> nf.."),
    ),
)
