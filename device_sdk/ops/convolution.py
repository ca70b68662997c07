"""Convolution of images in two dimensions, and its gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules, windows
from device_sdk.ops.bounds import Bound, Precision, conditioned
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.labels import Labeler, einsum
from device_sdk.ops.products import ACTIVATIONS, activation_attribute, plus
from device_sdk.ops.sampling import Draw, Sample
from device_sdk.ops.windows import Window, reshaped

_STEPS = ("stride", "padding", "dilation")
ATTRIBUTES: dict[str, str] = {**dict.fromkeys(_STEPS, "ints"), "groups": "int"}
DEFAULTS: dict[str, int] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def _weight_shape(weight: Layout) -> Shape:
    return windows.four_axes(weight, "weight", "filters, channels / groups, height, width")


def _checked_groups(groups: int, **counts: int) -> int:
    groups = views.as_int(groups, "groups")
    if groups < 1:
        raise InvalidArgumentError(f"groups must be at least 1, not {groups}")
    for name, count in counts.items():
        if count % groups:
            raise InvalidArgumentError(f"{count} {name} do not divide into {groups} groups")
    return groups


def forward_rule(*operands: Any, groups: int, **steps: Any) -> Signature:
    x, weight, bias = operands
    dtype = rules.common_dtype(operands, dtypes.FLOATS)
    batch, channels, *size = windows.image_shape(x, "x")
    filters, depth, *kernel_size = _weight_shape(weight)
    groups = _checked_groups(groups, filters=filters)
    if channels != depth * groups:
        raise InvalidArgumentError(
            f"x has {channels} channels, but weight takes {depth * groups} with groups={groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise InvalidArgumentError(f"bias must be [{filters}], one value for each filter")
    window = Window.checked(size, kernel_size, **steps)
    inputs = [x and rules.view(x, dtype) for x in operands]
    out = Layout(dtype, (batch, filters, *window.output_size))
    return Signature(inputs, [out], {**window.attributes(*_STEPS), "groups": groups})


def _input_grad_rule(
    grad: Layout, weight: Layout, *, input_size: Any, groups: int, **steps: Any
) -> Signature:
    dtype = rules.common_dtype((grad, weight), dtypes.FLOATS)
    batch = windows.image_shape(grad, "grad")[0]
    filters, depth, *kernel_size = _weight_shape(weight)
    groups = _checked_groups(groups, filters=filters)
    window = Window.checked(input_size, kernel_size, **steps)
    window.check_grad(grad, batch, filters)
    out = Layout(dtype, (batch, depth * groups, *window.input_size))
    attributes = window.attributes("input_size", *_STEPS)
    inputs = [rules.view(grad, dtype), rules.view(weight, dtype)]
    return Signature(inputs, [out], {**attributes, "groups": groups})


def _weight_grad_rule(
    x: Layout, grad: Layout, *, kernel_size: Any, groups: int, **steps: Any
) -> Signature:
    dtype = rules.common_dtype((x, grad), dtypes.FLOATS)
    batch, channels, *size = windows.image_shape(x, "x")
    filters = windows.image_shape(grad, "grad")[1]
    groups = _checked_groups(groups, channels=channels, filters=filters)
    window = Window.checked(size, kernel_size, **steps)
    window.check_grad(grad, batch, filters)
    out = Layout(dtype, (filters, channels // groups, *window.kernel_size))
    attributes = window.attributes("kernel_size", *_STEPS)
    inputs = [rules.view(x, dtype), rules.view(grad, dtype)]
    return Signature(inputs, [out], {**attributes, "groups": groups})


# Each op is one matrix product for each group, between two of these three stacks of matrices.


def _weight_matrices(shape: Shape, groups: int) -> Shape:
    return (groups, shape[0] // groups, math.prod(shape[1:]))


def _column_matrices(shape: Shape, window: Window, groups: int) -> Shape:
    return (shape[0], groups, shape[1] // groups * window.taps, window.count)


def _grad_matrices(shape: Shape, groups: int) -> Shape:
    return (shape[0], groups, shape[1] // groups, shape[2] * shape[3])


def forward(x: HostArray, weight: HostArray, bias: Maybe, *, groups: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], weight.shape[2:], **steps)
    columns = window.unfold(x).reshape(_column_matrices(x.shape, window, groups))
    y = weight.reshape(_weight_matrices(weight.shape, groups)) @ columns
    y = y.reshape(len(x), len(weight), *window.output_size)
    return y if bias is None else y + bias[:, None, None]


def _input_grad(grad: HostArray, weight: HostArray, *, groups: int, **steps: Shape) -> Any:
    window = Window(kernel_size=weight.shape[2:], **steps)
    matrices = weight.reshape(_weight_matrices(weight.shape, groups))
    columns = matrices.swapaxes(1, 2) @ grad.reshape(_grad_matrices(grad.shape, groups))
    channels = weight.shape[1] * groups
    return window.fold(columns.reshape(len(grad), channels, window.taps, window.count))


def _weight_grad(x: HostArray, grad: HostArray, *, groups: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    columns = window.unfold(x).reshape(_column_matrices(x.shape, window, groups))
    products = grad.reshape(_grad_matrices(grad.shape, groups)) @ columns.swapaxes(2, 3)
    return products.sum(0).reshape(grad.shape[1], x.shape[1] // groups, *window.kernel_size)


@rules.in_float32
def forward_parts(o: Any, x: Any, weight: Any, bias: Any, *, groups: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], weight.shape[2:], **steps)
    columns = reshaped(o, window.unfold_parts(o, x), _column_matrices(x.shape, window, groups))
    y = o.matmul(reshaped(o, weight, _weight_matrices(weight.shape, groups)), columns)
    y = y.reshape((x.shape[0], weight.shape[0], *window.output_size))
    return y if bias is None else o.add(y, bias[:, None, None])


@rules.in_float32
def _input_grad_parts(o: Any, grad: Any, weight: Any, *, groups: int, **steps: Shape) -> Any:
    window = Window(kernel_size=weight.shape[2:], **steps)
    matrices = reshaped(o, weight, _weight_matrices(weight.shape, groups)).permute((0, 2, 1))
    columns = o.matmul(matrices, reshaped(o, grad, _grad_matrices(grad.shape, groups)))
    shape = (grad.shape[0], weight.shape[1] * groups, window.taps, window.count)
    return window.fold_parts(o, columns.reshape(shape))


@rules.in_float32
def _weight_grad_parts(o: Any, x: Any, grad: Any, *, groups: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    filters, depth, terms = grad.shape[1], x.shape[1] // groups, x.shape[0] * window.count
    # The batch joins the inner axis, so that no product is stored for each image.
    left = reshaped(o, grad.permute((1, 0, 2, 3)), (groups, filters // groups, terms))
    columns = window.unfold_parts(o, x).permute((1, 2, 0, 3))
    right = reshaped(o, columns, (groups, depth * window.taps, terms)).permute((0, 2, 1))
    return o.matmul(left, right).reshape((filters, depth, *window.kernel_size))


def _bound(reference: Callable[..., Any], formula: str, terms: Callable[..., int]) -> Bound:
    """`terms(first operand's shape, second's, groups)` counts the products in one element."""

    def error(p: Precision, result: HostArray, *inputs: Any, groups: int, **steps: Shape) -> Any:
        magnitudes = (x if x is None else np.abs(x) for x in inputs)
        relative = p.summing(terms(inputs[0].shape, inputs[1].shape, groups) + 2) + 2 * p.product
        return relative * reference(*magnitudes, groups=groups, **steps)

    return conditioned(1, error, f"(S(n) + 2 P) {formula}")


# A kernel may multiply padding or skip it, as vendors' libraries do, and 0 * infinity is NaN.


def _infinite_unless_finite(x: HostArray) -> HostArray:
    return np.where(np.isfinite(dtypes.widen(x)), 0.0, np.inf)


def _weight_meets_padding(_: DType, x: HostArray, weight: HostArray, *__: Any, **how: Any) -> Any:
    how.pop("activation", None)
    return np.isnan(forward(np.ones(x.shape), _infinite_unless_finite(weight), None, **how))


def _grad_meets_padding(_: DType, x: HostArray, grad: HostArray, **how: Any) -> Any:
    return np.isnan(_weight_grad(np.ones(x.shape), _infinite_unless_finite(grad), **how))


def _weight_misses_pixel(_: DType, grad: HostArray, weight: HostArray, **how: Any) -> Any:
    taps = np.isinf(_infinite_unless_finite(weight)).astype(np.float64)
    by_channel = taps.reshape(how["groups"], len(taps) // how["groups"], *taps.shape[1:])
    return _input_grad(np.ones(grad.shape), taps, **how) < by_channel.sum((1, 3, 4)).reshape(
        -1, 1, 1
    )


def draw_layer(draw: Draw) -> tuple[Window, Shape, Shape, Shape, dict[str, Any]]:
    """A window, the shapes of x, weight and the output, and the keywords that all three take."""
    batch, depth, filters, *size = windows.draw_extents(draw, 2)
    groups = draw.choice((1, 1, 1, 2, 3, 0), rare=(1, 1, 0, 4, 32))
    if not groups:  # depthwise
        groups, depth, filters = max(depth, 1), 1, min(filters, draw.choice((1, 1, 2)))
    elif draw.sizes in ("long", "large"):
        depth, filters = -(-depth // groups), -(-filters // groups)
    window = windows.draw_window(draw, tuple(size), overhang=1)
    x = (batch, depth * groups, *window.input_size)
    weight = (filters * groups, depth, *window.kernel_size)
    out = (batch, filters * groups, *window.output_size)
    return window, x, weight, out, {**window.attributes(*_STEPS), "groups": groups}


def _draw_factor(draw: Draw, shape: Shape, dtype: DType, *, finite: bool) -> HostArray:
    values = draw.array(shape, dtype, tame=True)
    return np.where(np.isfinite(values), values, np.ones((), dtype)) if finite else values


def _forward_sample(draw: Draw, dtype: DType) -> Sample:
    window, x, weight, _, keywords = draw_layer(draw)
    images, bias = (draw.array(shape, dtype, tame=True) for shape in (x, weight[:1]))
    factor = _draw_factor(draw, weight, dtype, finite=any(window.padding))
    return Sample([images, factor, draw.choice((None, bias, bias))], keywords)


def _input_grad_sample(draw: Draw, dtype: DType) -> Sample:
    window, _, weight, out, keywords = draw_layer(draw)
    factor = _draw_factor(draw, weight, dtype, finite=not window.is_identity)
    grad = draw.array(out, dtype, tame=True)
    return Sample([grad, factor], {"input_size": window.input_size, **keywords})


def _weight_grad_sample(draw: Draw, dtype: DType) -> Sample:
    window, x, _, out, keywords = draw_layer(draw)
    factor = _draw_factor(draw, out, dtype, finite=any(window.padding))
    images = draw.array(x, dtype, tame=True)
    return Sample([images, factor], {"kernel_size": window.kernel_size, **keywords})


def _fused_rule(*operands: Any, activation: str = "none", **geometry: Any) -> Signature:
    x, weight, bias, residual = operands
    dtype = rules.common_dtype(operands, dtypes.FLOATS)
    plain = forward_rule(rules.view(x, dtype), weight, bias, **geometry)
    added = rules.optional_view(residual, dtype, plain.outputs[0].shape)
    chosen = activation_attribute(activation)
    return Signature([*plain.inputs, added], plain.outputs, {**plain.attributes, **chosen})


def _fused(*operands: Any, activation: str, **geometry: Any) -> Any:
    x, weight, bias, residual = operands
    return ACTIVATIONS[activation](plus(forward(x, weight, bias, **geometry), residual))


@rules.in_float32
def _fused_parts(o: Any, *operands: Any, activation: str, **geometry: Any) -> Any:
    x, weight, bias, residual = operands
    y = o.conv2d(x, weight, bias, **geometry)
    y = y if residual is None else o.add(y, residual)
    return y if activation == "none" else getattr(o, activation)(y)


def _fused_error(
    p: Precision, result: HostArray, *inputs: Any, activation: str, **geometry: Any
) -> Any:
    # The residual is one more term of the sum, and GELU's slope is 1.13.
    terms = _fused(*(x if x is None else np.abs(x) for x in inputs), activation="none", **geometry)
    relative = p.summing(math.prod(inputs[1].shape[1:]) + 3) + 2 * p.product
    return 1.2 * (relative + 12 * p.compute) * terms


def _fused_sample(draw: Draw, dtype: DType) -> Sample:
    operands, keywords = _forward_sample(draw, dtype)
    window = {key: keywords[key] for key in _STEPS}
    x, weight = (np.shape(operand) for operand in operands[:2])
    out = (x[0], weight[0], *Window(x[2:], weight[2:], **window).output_size)
    residual = draw.choice((None, *[draw.array(out, dtype, tame=True)] * 2))
    activation = draw.in_turn(list(ACTIVATIONS))
    return Sample([*operands, residual], {**keywords, "activation": activation})


#: With groups, channels and filters stay whole.
labels: partial[Labeler] = partial(einsum, whole=lambda groups=1, **_: "" if groups == 1 else "cf")
_convolution = partial(OpDef, attributes=ATTRIBUTES, defaults=DEFAULTS, precision="half")
_ACCUMULATES = " Half types accumulate in float32."

OPS = (
    _convolution(
        name="conv2d",
        doc="The cross-correlation of x[n, c, h, w], padded with zeros, with weight[f, c / groups, "
        "kh, kw], plus bias[f]. stride and dilation are (height, width), and padding is (top, "
        "left, bottom, right). Whether a weight that is not finite makes NaN of padding is "
        "unspecified." + _ACCUMULATES,
        inputs=named("x weight bias?"),
        rule=forward_rule,
        reference=forward,
        sample=_forward_sample,
        bound=_bound(forward, "conv2d(|x|, |weight|, |bias|)", lambda x, w, _: math.prod(w[1:])),
        unspecified=_weight_meets_padding,
        decomposition=forward_parts,
        labels=labels("nc.. fc.. f -> nf..", added=(2,)),
    ),
    _convolution(
        name="fused_conv2d",
        doc="activation(conv2d(x, weight, bias) + residual[n, f, oh, ow]), with the activations of "
        "linear. Unlike there, the residual is added before the activation." + _ACCUMULATES,
        inputs=named("x weight bias? residual?"),
        attributes={**ATTRIBUTES, "activation": "string"},
        rule=_fused_rule,
        reference=_fused,
        sample=_fused_sample,
        bound=conditioned(2, _fused_error, "the errors of conv2d, add and the activation"),
        unspecified=_weight_meets_padding,
        decomposition=_fused_parts,
        labels=labels("n... f... f nf.. -> nf.."),
    ),
    _convolution(
        name="conv2d_input_grad",
        doc="The gradient of conv2d with respect to an x of input_size (h, w), which is a "
        "transposed convolution. 0 for a pixel in no window. Whether a weight that is not finite "
        "makes NaN of the pixels that it never meets is unspecified." + _ACCUMULATES,
        inputs=named("grad weight"),
        attributes={"input_size": "ints", **ATTRIBUTES},
        rule=_input_grad_rule,
        reference=_input_grad,
        sample=_input_grad_sample,
        bound=_bound(
            _input_grad,
            "conv2d_input_grad(|grad|, |weight|)",
            lambda grad, w, groups: grad[1] // groups * math.prod(w[2:]),
        ),
        unspecified=_weight_misses_pixel,
        decomposition=_input_grad_parts,
        labels=labels("nf.. fc.. -> nc.."),
    ),
    _convolution(
        name="conv2d_weight_grad",
        doc="The gradient of conv2d with respect to a weight of kernel_size (kh, kw). 0 for an "
        "empty batch. Whether a grad that is not finite makes NaN of padding is unspecified."
        + _ACCUMULATES,
        inputs=named("x grad"),
        attributes={"kernel_size": "ints", **ATTRIBUTES},
        rule=_weight_grad_rule,
        reference=_weight_grad,
        sample=_weight_grad_sample,
        bound=_bound(
            _weight_grad, "conv2d_weight_grad(|x|, |grad|)", lambda x, g, _: g[0] * math.prod(g[2:])
        ),
        unspecified=_grad_meets_padding,
        decomposition=_weight_grad_parts,
        labels=labels("nc.. nf.. -> fc.."),
        precision=None,
    ),
)
