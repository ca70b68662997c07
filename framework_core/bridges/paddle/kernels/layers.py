"""Products, softmax, losses and norms."""

import math
from typing import Any

from device_sdk import dtypes
from framework_core.autograd.formula import reshaped, widened
from framework_core.bridges.paddle.kernels.table import (
    Function,
    Ints,
    Outs,
    add,
    at_least_1d,
    backward,
    cast,
    row,
    unwrapped,
)
from framework_core.manipulation import moveaxis
from framework_core.tensor import Tensor
from framework_core.tensor import ops as o


def _turned(x: Any, transposed: bool) -> Any:
    return x.mT if transposed and x is not None and x.ndim > 1 else x


@row("matmul_grad")
def _matmul_grad(x: Tensor, y: Tensor, g: Tensor, turn_x: bool, turn_y: bool, *, outs: Outs) -> Any:
    dx, dy = backward("matmul", g, [_turned(x, turn_x), _turned(y, turn_y)], outs)
    return _turned(dx, turn_x), _turned(dy, turn_y)


@row("linear_v2")
def _linear(x: Tensor, weight: Tensor, bias: Tensor, transposed: bool) -> Any:
    weight = _turned(weight, transposed)
    is_plain = x.ndim > 1 and weight.ndim == 2 and bias.shape == weight.shape[1:]
    return o.linear(x, weight, bias) if is_plain else x @ weight + bias


@row("linear_v2_grad")
def _linear_grad(
    x: Tensor, weight: Tensor, bias: Tensor, g: Tensor, transposed: bool, *, outs: Outs
) -> Any:
    products = _matmul_grad(x, weight, g, False, transposed, outs=outs[:2])
    return *products, *backward("add", g, [bias, g], outs[2:])


def _softmax(name: str) -> Function:
    return lambda x, axis: getattr(o, name)(at_least_1d(x), axis=axis)


def _softmax_grad(name: str) -> Function:
    return lambda out, g, axis: backward(
        name, at_least_1d(g), [at_least_1d(out)], out=at_least_1d(out), axis=axis
    )


# fmt: off
add(dtypes.REAL_NUMBERS, {
    "matmul": lambda x, y, turn_x, turn_y: _turned(x, turn_x) @ _turned(y, turn_y),
})
add(dtypes.FLOATS, {
    "bmm": o.matmul,
    "bmm_grad": lambda x, y, g, *, outs: backward("matmul", g, [x, y], outs),
    "dot": lambda x, y: o.sum(x * y, axes=-1),
    "dot_grad": lambda x, y, g, *, outs: backward("multiply", g[..., None], [x, y], outs),
    "softmax": _softmax("softmax"),
    "log_softmax": _softmax("log_softmax"),
    "softmax_grad": _softmax_grad("softmax"),
    "log_softmax_grad": _softmax_grad("log_softmax"),
})
# fmt: on


def _classes(label: Tensor, scores: Tensor, ignored: int, axis: int) -> tuple[Tensor, Tensor]:
    """Which labels count, and their classes, both with extent 1 on the axis."""
    axis %= scores.ndim
    label = reshaped(label, (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    label = cast(label, dtypes.int64)
    counted = label != ignored
    return counted, unwrapped(o.where(counted, label, 0), scores.shape[axis])


@row("cross_entropy_with_softmax")
def _cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft: bool,
    normalise: bool,
    stable: bool,
    ignored: int,
    axis: int,
) -> Any:
    if not normalise:
        return "its input is probabilities"
    logs = o.log_softmax(widened(logits), axis=axis)
    if soft:
        loss = -o.sum(logs * label, axes=axis, keepdims=True)
    else:
        counted, classes = _classes(label, logits, ignored, axis)
        loss = o.where(counted, -o.gather(logs, classes, axis=axis), 0.0)
    return cast(o.exp(logs), logits.dtype), cast(loss, logits.dtype)


@row("cross_entropy_with_softmax_grad")
def _cross_entropy_grad(
    label: Tensor, softmax: Tensor, g: Tensor, soft: bool, normalise: bool, stable: bool,
    ignored: int, axis: int,
) -> Any:  # fmt: skip
    if not normalise:
        return "its input is probabilities"
    if soft:
        return g * (softmax - label)
    counted, classes = _classes(label, softmax, ignored, axis)
    return o.scatter_add(softmax, classes, -1.0, axis=axis) * o.where(counted, g, 0.0)


def _moments(x: Tensor, axes: Ints) -> tuple[Any, Any]:
    wide = widened(x)
    mean = o.mean(wide, axes=axes, keepdims=True)
    centred = wide - mean
    return mean, o.mean(centred * centred, axes=axes, keepdims=True)


def _as_rows(x: Tensor, first: int, *parameters: Tensor | None) -> list[Any]:
    rows = reshaped(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:])))
    return [rows, *(p if p is None else reshaped(p, (p.size,)) for p in parameters)]


def _like(results: Any, operands: Any) -> list[Any]:
    pairs = zip(results, operands, strict=True)
    return [y if y is None else cast(reshaped(y, x.shape), x.dtype) for y, x in pairs]


@row("layer_norm")
def _layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, first: int
) -> Any:
    operands = _as_rows(x, first, scale, bias)
    (y,) = _like([o.layer_norm(*operands, epsilon=epsilon)], [x])
    return y, *(reshaped(each, x.shape[:first]) for each in _moments(operands[0], (1,)))


@row("layer_norm_grad")
def _layer_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    g: Tensor, epsilon: float, first: int, *, outs: Outs,
) -> Any:  # fmt: skip
    operands, g = _as_rows(x, first, scale, bias), _as_rows(g, first)[0]
    return _like(backward("layer_norm", g, operands, outs, epsilon=epsilon), (x, scale, bias))


def _channels_first(x: Tensor, order: str) -> Tensor:
    return moveaxis(x, -1, 1) if order.endswith("C") and x.ndim > 2 else x


def _restored(x: Any, order: str) -> Any:
    return moveaxis(x, 1, -1) if x is not None and order.endswith("C") and x.ndim > 2 else x


@row("batch_norm")
def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, bias: Tensor | None,
    is_test: bool, momentum: float, epsilon: float, order: str, is_frozen: bool, is_trained: bool,
) -> Any:  # fmt: skip
    """It also gives the running statistics, and the batch's mean and inverse deviation."""
    if not x.size:
        return "its input is empty"
    x, nothing = _channels_first(x, order), mean[:0]
    used, statistics = [mean, variance], [mean, variance, nothing, nothing]
    if not is_frozen and (is_trained or not is_test):
        used = [reshaped(each, mean.shape) for each in _moments(x, (0, *range(2, x.ndim)))]
        pairs = zip((mean, variance), used, strict=True)
        running = [cast(old * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
        statistics = [*running, used[0], o.rsqrt(used[1] + epsilon)]
    y = cast(o.batch_norm(x, *used, scale, bias, epsilon=epsilon), x.dtype)
    return _restored(y, order), *statistics, nothing


@row("batch_norm_grad")
def _batch_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    batch_mean: Tensor, inverse: Tensor, reserve: Any, g: Tensor, momentum: float, epsilon: float,
    order: str, is_test: bool, is_frozen: bool, is_trained: bool, *, outs: Outs,
) -> Any:  # fmt: skip
    if not x.size:
        return "its input is empty"
    x, g = _channels_first(x, order), _channels_first(g, order)
    if is_frozen or (is_test and not is_trained):
        wanted = (outs[0], False, False, *outs[1:])
        dx, _, _, *rest = backward(
            "batch_norm", g, [x, mean, variance, scale, bias], wanted, epsilon=epsilon
        )
        return _restored(dx, order), *rest
    axes, each = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    normal = (widened(x) - reshaped(batch_mean, each)) * reshaped(inverse, each)
    g = widened(g)
    moment, total = o.sum(g * normal, axes=axes), o.sum(g, axes=axes)
    share = x.shape[1] / x.size
    centred = g - reshaped(total * share, each) - normal * reshaped(moment * share, each)
    dx = centred * reshaped(inverse if scale is None else inverse * scale, each)
    return _restored(cast(dx, x.dtype), order), moment, total


@row("sigmoid_cross_entropy_with_logits")
def _logistic_loss(x: Tensor, label: Tensor, weight: Any, normalise: bool, ignored: int) -> Any:
    if weight is not None or normalise:
        return "it is weighted or normalised"
    return o.where(label == ignored, 0.0, o.logaddexp(x, 0.0) - x * label)


@row("sigmoid_cross_entropy_with_logits_grad")
def _logistic_loss_grad(
    x: Tensor, label: Tensor, weight: Any, g: Tensor, normalise: bool, ignored: int
) -> Any:
    if weight is not None or normalise:
        return "it is weighted or normalised"
    return o.where(label == ignored, 0.0, g * (o.sigmoid(x) - label))
