"""Maximum and average pooling of images, and their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules, windows
from device_sdk.ops.bounds import EXACT_BUT_FOR_ZEROS, Bound, Precision, conditioned
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import einsum
from device_sdk.ops.sampling import Draw, Sample
from device_sdk.ops.windows import Window, reshaped

_AVERAGE = ("kernel_size", "stride", "padding")
_MAXIMUM = (*_AVERAGE, "dilation")


def _checked(size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    stride = kernel_size if stride is None else stride
    window = Window.checked(size, kernel_size, stride, padding, dilation)
    for axis, extent in enumerate(window.input_size):
        first, step, gap = -window.padding[axis], window.stride[axis], window.dilation[axis]
        last = first + (window.output_size[axis] - 1) * step
        # Taps that are further apart than the image is long can pass on both sides of it.
        straddles = gap > extent and any(
            start % gap >= extent for start in range(first, min(0, last + 1), step)
        )
        if first + window.span[axis] <= 0 or last >= extent or straddles:
            raise InvalidArgumentError(f"with padding {padding}, a window holds only padding")
    return window


def _maximum_rule(
    x: Layout, *grad: Layout, kernel_size: Any, dilation: Any = 1, **steps: Any
) -> Signature:
    """Of the pooling, or with `grad` of its gradient."""
    dtype = rules.common_dtype((x, *grad), dtypes.FLOATS)
    batch, channels, *size = windows.image_shape(x, "x")
    window = _checked(size, kernel_size, dilation=dilation, **steps)
    if grad:
        window.check_grad(grad[0], batch, channels)
    out = Layout(dtype, x.shape if grad else (batch, channels, *window.output_size))
    inputs = [rules.view(each, dtype) for each in (x, *grad)]
    return Signature(inputs, [out], window.attributes(*_MAXIMUM))


def _average_rule(
    x: Layout, *, kernel_size: Any, count_include_pad: bool = True, **steps: Any
) -> Signature:
    dtype = rules.common_dtype([x], dtypes.FLOATS)
    batch, channels, *size = windows.image_shape(x, "x")
    window = _checked(size, kernel_size, **steps)
    out = Layout(dtype, (batch, channels, *window.output_size))
    counting = {"count_include_pad": int(bool(count_include_pad))}
    return Signature([rules.view(x, dtype)], [out], {**window.attributes(*_AVERAGE), **counting})


def _average_grad_rule(
    grad: Layout, *, input_size: Any, kernel_size: Any, count_include_pad: bool = True, **steps: Any
) -> Signature:
    dtype = rules.common_dtype([grad], dtypes.FLOATS)
    batch, channels, *_ = windows.image_shape(grad, "grad")
    window = _checked(input_size, kernel_size, **steps)
    window.check_grad(grad, batch, channels)
    out = Layout(dtype, (batch, channels, *window.input_size))
    counting = {"count_include_pad": int(bool(count_include_pad))}
    attributes = window.attributes("input_size", *_AVERAGE)
    return Signature([rules.view(grad, dtype)], [out], {**attributes, **counting})


def _maximum(x: HostArray, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    return window.unfold(x, -np.inf).max(2).reshape(*x.shape[:2], *window.output_size)


def _winners(x: HostArray, window: Window) -> HostArray:
    """Columns that are true at each window's first maximum, which is never padding."""
    columns = window.unfold(x, -np.inf)
    largest = (columns == columns.max(2, keepdims=True)) | np.isnan(columns)
    first = (largest & window.unfold(np.ones(window.input_size, bool))).argmax(2, keepdims=True)
    return np.asarray(first == np.arange(window.taps)[:, None])


def _as_columns(grad: HostArray, window: Window) -> HostArray:
    shape = (*grad.shape[:2], window.taps, window.count)
    return np.broadcast_to(grad.reshape(*grad.shape[:2], 1, window.count), shape)


def _maximum_grad(x: HostArray, grad: HostArray, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    return window.fold(np.where(_winners(x, window), _as_columns(grad, window), 0))


def _divisors(window: Window, count_include_pad: int) -> Any:
    if count_include_pad:
        return window.taps
    return window.unfold(np.ones(window.input_size)).sum(0).reshape(window.output_size)


def _average(x: HostArray, *, count_include_pad: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    sums = window.unfold(x).sum(2).reshape(*x.shape[:2], *window.output_size)
    return sums / _divisors(window, count_include_pad)


def _average_grad(grad: HostArray, *, count_include_pad: int, **steps: Shape) -> Any:
    window = Window(**steps)
    return window.fold(_as_columns(grad / _divisors(window, count_include_pad), window))


def _maximum_parts(o: Any, x: Any, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    largest = o.max(window.unfold_parts(o, x, -math.inf), axes=2)
    return largest.reshape((*x.shape[:2], *window.output_size))


@rules.in_float32
def _maximum_grad_parts(o: Any, x: Any, grad: Any, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    columns = window.unfold_parts(o, x, -math.inf)
    largest = o.equal(columns, o.max(columns, axes=2, keepdims=True))
    largest = o.bitwise_or(largest, o.isnan(columns))
    # Padding has the highest position, so a pixel beats it even if both are minus infinity.
    winners = o.min(o.where(largest, window.positions(o), window.pixels), axes=2)
    return window.add_up_parts(o, reshaped(o, grad, winners.shape), winners)


def _divide_parts(o: Any, sums: Any, window: Window, count_include_pad: int) -> Any:
    """sums[..., windows], each divided by its number of terms."""
    if count_include_pad or not any(window.padding):
        return o.divide(sums, float(window.taps))
    inside = o.cast(o.less(window.positions(o), window.pixels), dtype=sums.dtype)
    return o.divide(sums, o.sum(inside, axes=0))


@rules.in_float32
def _average_parts(o: Any, x: Any, *, count_include_pad: int, **steps: Shape) -> Any:
    window = Window(x.shape[2:], **steps)
    means = _divide_parts(o, o.sum(window.unfold_parts(o, x), axes=2), window, count_include_pad)
    return means.reshape((*x.shape[:2], *window.output_size))


@rules.in_float32
def _average_grad_parts(o: Any, grad: Any, *, count_include_pad: int, **steps: Shape) -> Any:
    window, leading = Window(**steps), grad.shape[:2]
    flat = reshaped(o, grad, (*leading, 1, window.count))
    shares = _divide_parts(o, flat, window, count_include_pad)
    return window.fold_parts(o, shares.broadcast_to((*leading, window.taps, window.count)))


def _bound(reference: Callable[..., Any], formula: str) -> Bound:
    """For a sum, over at most a window's taps, of multiples of the last operand."""

    def error(p: Precision, result: HostArray, *inputs: HostArray, **attributes: Any) -> Any:
        relative = p.summing(math.prod(attributes["kernel_size"])) + 4 * p.compute
        return relative * reference(*inputs[:-1], np.abs(inputs[-1]), **attributes)

    return conditioned(1, error, f"(S(kh kw) + 4 eps) {formula}")


def _draw_layer(draw: Draw, *, dilated: bool) -> tuple[Window, Shape, Shape]:
    """A window, and the shapes of x and of the output."""
    batch, channels, height, width = windows.draw_extents(draw, 1)
    window = windows.draw_window(draw, (height, width), dilated=dilated)
    if window.is_identity and (height * width <= 200 or draw.is_free):  # of more use: a global one
        window = Window((height, width), (height, width), (1, 1), (0, 0, 0, 0))
    return window, (batch, channels, *window.input_size), (batch, channels, *window.output_size)


def _draw_contenders(draw: Draw, shape: Shape, dtype: DType) -> HostArray:
    """Values with ties, and with windows whose maximum is negative or minus infinity."""
    x = dtypes.widen(draw.array(shape, dtype, tame=draw.values == "special"))
    if draw.values == "stress":
        x = draw.rng.integers(-3, 0, shape)
    elif draw.values == "special":
        x = np.where(draw.rng.random(shape) < draw.rng.choice((0.1, 0.8)), -np.inf, x)
    return dtypes.convert(x, dtype)


def _maximum_sample(draw: Draw, dtype: DType) -> Sample:
    window, x, _ = _draw_layer(draw, dilated=True)
    return Sample([_draw_contenders(draw, x, dtype)], window.attributes(*_MAXIMUM))


def _maximum_grad_sample(draw: Draw, dtype: DType) -> Sample:
    window, x, out = _draw_layer(draw, dilated=True)
    operands = [_draw_contenders(draw, x, dtype), draw.array(out, dtype, tame=True)]
    return Sample(operands, window.attributes(*_MAXIMUM))


def _average_sample(draw: Draw, dtype: DType) -> Sample:
    window, shape, _ = _draw_layer(draw, dilated=False)
    x = draw.array(shape, dtype, tame=True)
    if draw.values == "stress":
        x = dtypes.convert(dtypes.widen(x) * 5000, dtype)  # float16 sums overflow
    return Sample([x], {**window.attributes(*_AVERAGE), "count_include_pad": draw.flag()})


def _average_grad_sample(draw: Draw, dtype: DType) -> Sample:
    window, _, out = _draw_layer(draw, dilated=False)
    keywords = {**window.attributes("input_size", *_AVERAGE), "count_include_pad": draw.flag()}
    return Sample([draw.array(out, dtype, tame=True)], keywords)


_DEFAULTS = {"stride": None, "padding": 0}  # the stride is then the kernel's size
_pooling = partial(OpDef, defaults=_DEFAULTS, labels=einsum("nc.. nc.. -> nc.."))
_max_pooling = partial(_pooling, attributes=dict.fromkeys(_MAXIMUM, "ints"), rule=_maximum_rule)
_AVERAGE_ATTRIBUTES = {**dict.fromkeys(_AVERAGE, "ints"), "count_include_pad": "int"}
_WINDOWS = (
    " each window of x[n, c, h, w]. padding is (top, left, bottom, right), and every window "
    "holds at least one pixel."
)
_ACCUMULATES = " Half types accumulate in float32."

OPS = (
    _max_pooling(
        name="max_pool2d",
        doc=f"The largest pixel in{_WINDOWS} NaN propagates.",
        inputs=named("x"),
        reference=_maximum,
        sample=_maximum_sample,
        bound=EXACT_BUT_FOR_ZEROS,
        decomposition=_maximum_parts,
    ),
    _max_pooling(
        name="max_pool2d_grad",
        doc="The gradient of max_pool2d. Each element of grad is added at its window's first "
        "maximum, counting row by row, or at its first NaN." + _ACCUMULATES,
        inputs=named("x grad"),
        reference=_maximum_grad,
        sample=_maximum_grad_sample,
        bound=_bound(_maximum_grad, "max_pool2d_grad(x, |grad|)"),
        decomposition=_maximum_grad_parts,
        jumps=True,
        no_gradient="it is a gradient itself, and second derivatives are not offered",
    ),
    _pooling(
        name="avg_pool2d",
        doc=f"The mean of{_WINDOWS} Padding counts as zeros if count_include_pad, else not at all."
        + _ACCUMULATES,
        inputs=named("x"),
        attributes=_AVERAGE_ATTRIBUTES,
        rule=_average_rule,
        reference=_average,
        sample=_average_sample,
        bound=_bound(_average, "avg_pool2d(|x|)"),
        decomposition=_average_parts,
    ),
    _pooling(
        name="avg_pool2d_grad",
        doc="The gradient of avg_pool2d with respect to an x of input_size (h, w)." + _ACCUMULATES,
        inputs=named("grad"),
        attributes={"input_size": "ints", **_AVERAGE_ATTRIBUTES},
        rule=_average_grad_rule,
        reference=_average_grad,
        sample=_average_grad_sample,
        bound=_bound(_average_grad, "avg_pool2d_grad(|grad|)"),
        decomposition=_average_grad_parts,
    ),
)
