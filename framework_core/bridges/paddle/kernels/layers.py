"""Products, softmax and losses."""

from typing import Any

from device_sdk.host import dtypes
from framework_core.bridges.paddle.kernels.checks import Refusal, checked, is_probability
from framework_core.bridges.paddle.kernels.table import (
    Function,
    Outs,
    at_least_1d,
    backward,
    cast,
    lower_all,
    lowers,
    unwrapped,
)
from framework_core.core.formula import reshaped, sum_to, widened
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _turned(x: Any, transposed: bool) -> Any:
    return x.mT if transposed and x is not None and x.ndim > 1 else x


@lowers("matmul_grad")
def _matmul_grad(x: Tensor, y: Tensor, g: Tensor, turn_x: bool, turn_y: bool, *, outs: Outs) -> Any:
    dx, dy = backward("matmul", g, [_turned(x, turn_x), _turned(y, turn_y)], outs)
    return _turned(dx, turn_x), _turned(dy, turn_y)


@lowers("linear_v2")
def _linear(x: Tensor, weight: Tensor, bias: Tensor, transposed: bool) -> Any:
    weight = _turned(weight, transposed)
    is_plain = x.ndim > 1 and weight.ndim == 2 and bias.shape == weight.shape[1:]
    if is_plain:
        return o.linear(x, weight, bias)
    return cast(widened(x) @ widened(weight) + bias, x.dtype)


@lowers("linear_v2_grad")
def _linear_grad(
    x: Tensor, weight: Tensor, bias: Tensor, g: Tensor, transposed: bool, *, outs: Outs
) -> Any:
    products = _matmul_grad(x, weight, g, False, transposed, outs=outs[:2])
    return *products, *backward("add", g, [bias, g], outs[2:])


def _log_softmax(x: Tensor, axis: int) -> Any:
    """Paddle raises each logit to within 64 of the largest, so that no logarithm is infinite."""
    logs = o.log_softmax(at_least_1d(x), axis=axis)
    return o.maximum(logs, o.max(logs, axes=axis, keepdims=True) - 64) if x.size else logs


def _bce_loss(x: Tensor, label: Tensor) -> Any:
    loss = (label - 1) * o.maximum(o.log1p(-x), -100.0) - label * o.maximum(o.log(x), -100.0)
    return checked(loss, is_probability(x), Refusal.BCE_INPUT)


def _softmax_grad(name: str) -> Function:
    return lambda out, g, axis: backward(
        name, at_least_1d(g), [at_least_1d(out)], out=at_least_1d(out), axis=axis
    )


# fmt: off
lower_all(dtypes.REAL_NUMBERS, {
    "matmul": lambda x, y, turn_x, turn_y: _turned(x, turn_x) @ _turned(y, turn_y),
})
lower_all(dtypes.FLOATS, {
    "bmm": o.matmul,
    "bmm_grad": lambda x, y, g, *, outs: backward("matmul", g, [x, y], outs),
    "mv": o.matmul,
    "mv_grad": lambda x, y, g, *, outs: backward("matmul", g, [x, y], outs),
    "softmax": lambda x, axis: o.softmax(at_least_1d(x), axis=axis),
})
lower_all(dtypes.FLOATS, {
    "addmm": lambda c, x, y, beta, alpha: (x @ y) * alpha + (c * beta if beta else 0.0),
    "addmm_grad": lambda c, x, y, g, alpha, beta, *, outs: (
        sum_to(g * beta, c.shape), *backward("matmul", g * alpha, [x, y], outs[1:])),
    "label_smooth": lambda label, prior, share: label * (1 - share) + (
        share / max(label.shape[-1], 1) if prior is None else prior * share),
    "label_smooth_grad": lambda g, share: g * (1 - share),
    "bce_loss": _bce_loss,
    "bce_loss_grad": lambda x, label, g: g * (x - label) / o.maximum((1 - x) * x, 1e-12),
    "dot": lambda x, y: o.sum(x * y, axes=-1),
    "dot_grad": lambda x, y, g, *, outs: backward("multiply", g[..., None], [x, y], outs),
    "log_softmax": _log_softmax,
    "softmax_grad": _softmax_grad("softmax"),
    "log_softmax_grad": _softmax_grad("log_softmax"),
}, wide=True)
# fmt: on


def _classes(label: Tensor, scores: Tensor, ignored: int, axis: int) -> tuple[Tensor, Tensor]:
    """Which labels count, and their classes, both with extent 1 on the axis."""
    axis %= scores.ndim
    label = reshaped(label, (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    label = cast(label, dtypes.int64)
    counted = label != ignored
    return counted, unwrapped(o.where(counted, label, 0), scores.shape[axis])


@lowers("cross_entropy_with_softmax", wide=True)
def _cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft: bool,
    normalize: bool,
    stable: bool,
    ignored: int,
    axis: int,
) -> Any:
    if not normalize:
        return "its input is probabilities"
    logs = _log_softmax(logits, axis)
    if soft:
        loss = -o.sum(logs * label, axes=axis, keepdims=True)
    else:
        counted, classes = _classes(label, logits, ignored, axis)
        loss = o.where(counted, -o.gather(logs, classes, axis=axis), 0.0)
    return o.exp(logs), loss


@lowers("cross_entropy_with_softmax_grad", wide=True)
def _cross_entropy_grad(
    label: Tensor, softmax: Tensor, g: Tensor, soft: bool, normalize: bool, stable: bool,
    ignored: int, axis: int,
) -> Any:  # fmt: skip
    if not normalize:
        return "its input is probabilities"
    if soft:
        return g * (softmax - label)
    counted, classes = _classes(label, softmax, ignored, axis)
    return o.where(counted, o.scatter_add(softmax, classes, -1.0, axis=axis) * g, 0.0)


@lowers("sigmoid_cross_entropy_with_logits", wide=True)
def _logistic_loss(x: Tensor, label: Tensor, weight: Any, normalize: bool, ignored: int) -> Any:
    if weight is not None or normalize:
        return "it is weighted or normalised"
    return o.where(label == ignored, 0.0, o.logaddexp(x, 0.0) - x * label)


@lowers("sigmoid_cross_entropy_with_logits_grad", wide=True)
def _logistic_loss_grad(
    x: Tensor, label: Tensor, weight: Any, g: Tensor, normalize: bool, ignored: int
) -> Any:
    if weight is not None or normalize:
        return "it is weighted or normalised"
    return o.where(label == ignored, 0.0, g * (o.sigmoid(x) - label))


@lowers("huber_loss", wide=True)
def _huber_loss(x: Tensor, label: Tensor, delta: float) -> Any:
    residual = label - x
    near = o.minimum(error := o.abs(residual), delta)
    return near * (error - near * 0.5), residual


@lowers("huber_loss_grad", wide=True)
def _huber_loss_grad(residual: Tensor, g: Tensor, delta: float) -> Any:
    slope = g * o.clip(residual, -delta, delta)
    return -slope, slope
