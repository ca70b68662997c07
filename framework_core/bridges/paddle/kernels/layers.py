"""Products, softmax and losses."""

from collections.abc import Sequence
from typing import Any

from device_sdk.host import dtypes
from device_sdk.host.ops import Check
from device_sdk.host.views import with_extent
from framework_core.bridges.paddle.kernels.common import backward
from framework_core.bridges.paddle.kernels.table import (
    Function,
    Group,
    Outs,
    Table,
    lower_all,
    lowers,
)
from framework_core.core.formula import reshaped, sum_to, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import losses
from framework_core.lowering.activations import log_softmax_grad, softmax_grad
from framework_core.lowering.basics import at_least_1d, cast, per_channel
from framework_core.lowering.checks import guarded, is_probability
from framework_core.lowering.einsum import Equation


def _turned(x: Any, transposed: bool) -> Any:
    return x.mT if transposed and x is not None and x.ndim > 1 else x


@lowers("matmul", dtypes.REAL_NUMBERS)
def _matmul(x: Tensor, y: Tensor, turn_x: bool, turn_y: bool) -> Any:
    return _turned(x, turn_x) @ _turned(y, turn_y)


@lowers("matmul_grad")
def _matmul_grad(x: Tensor, y: Tensor, g: Tensor, turn_x: bool, turn_y: bool, *, outs: Outs) -> Any:
    dx, dy = backward("matmul", g, [_turned(x, turn_x), _turned(y, turn_y)], outs)
    return _turned(dx, turn_x), _turned(dy, turn_y)


@lowers("linear_v2")
def _linear(x: Tensor, weight: Tensor, bias: Tensor, transposed: bool) -> Any:
    weight = _turned(weight, transposed)
    is_plain = x.ndim > 1 and weight.ndim == 2 and bias.shape == weight.shape[1:]
    if is_plain:
        return op.linear(x, weight, bias)
    return cast(widened(x) @ widened(weight) + bias, x.dtype)


@lowers("linear_v2_grad")
def _linear_grad(
    x: Tensor, weight: Tensor, bias: Tensor, g: Tensor, transposed: bool, *, outs: Outs
) -> Any:
    products = _matmul_grad(x, weight, g, False, transposed, outs=outs[:2])
    return *products, *backward("add", g, [bias, g], outs[2:])


@lowers("einsum", wide=True)
def _einsum(xs: Sequence[Tensor], text: str) -> Any:
    """Paddle gives the gradient the inputs' shapes, and for their values the second output."""
    return Equation(text, [x.shape for x in xs]).evaluate(xs), list(xs), None


@lowers("einsum_grad", wide=True)
def _einsum_grad(
    shapes: Sequence[Tensor], xs: Sequence[Tensor], g: Tensor, text: str, *, outs: Outs
) -> Any:
    equation = Equation(text, [x.shape for x in xs])
    return [None if out is False else equation.gradient(g, xs, i) for i, out in enumerate(outs[0])]


def _slopes(x: Tensor, slopes: Tensor, order: str, mode: str) -> Tensor:
    """Those of prelu, shaped to broadcast over x."""
    if mode == "channel":
        return reshaped(slopes, (slopes.size,)) if order.endswith("C") else per_channel(slopes, x)
    return reshaped(slopes, x.shape[1:] if mode == "element" else ())


@lowers("prelu")
def _prelu(x: Tensor, slopes: Tensor, order: str, mode: str) -> Any:
    return op.where(x > 0, x, x * _slopes(x, slopes, order, mode))


@lowers("prelu_grad", wide=True)
def _prelu_grad(x: Tensor, slopes: Tensor, g: Tensor, order: str, mode: str) -> Any:
    spread = _slopes(x, slopes, order, mode)
    of_slopes = sum_to(op.where(x > 0, 0.0, x * g), spread.shape)
    return op.where(x > 0, g, g * spread), reshaped(of_slopes, slopes.shape)


def _log_softmax(x: Tensor, axis: int) -> Any:
    """Paddle raises each logit to within 64 of the largest, so that no logarithm is infinite."""
    logs = op.log_softmax(at_least_1d(x), axis=axis)
    return op.maximum(logs, op.max(logs, axes=axis, keepdims=True) - 64) if x.size else logs


def _bce_loss(x: Tensor, label: Tensor) -> Any:
    return guarded(losses.binary_cross_entropy(x, label), is_probability(x), Check.BCE_INPUT)


def _along(formula: Function) -> Function:
    return lambda out, g, axis: formula(at_least_1d(g), at_least_1d(out), axis)


lowers("bmm mv")(op.matmul)
lowers("bmm_grad mv_grad")(lambda x, y, g, *, outs: backward("matmul", g, [x, y], outs))
lowers("softmax")(lambda x, axis: op.softmax(at_least_1d(x), axis=axis))
_OF_FLOATS_WIDENED: Table = {
    "addmm": lambda c, x, y, beta, alpha: (x @ y) * alpha + (c * beta if beta else 0.0),
    "addmm_grad": lambda c, x, y, g, alpha, beta, *, outs: (
        sum_to(g * beta, c.shape),
        *backward("matmul", g * alpha, [x, y], outs[1:]),
    ),
    "label_smooth": lambda label, prior, share: (
        label * (1 - share) + (share / max(label.shape[-1], 1) if prior is None else prior * share)
    ),
    "label_smooth_grad": lambda g, share: g * (1 - share),
    "bce_loss": _bce_loss,
    "bce_loss_grad": lambda x, label, g: g * (x - label) / op.maximum((1 - x) * x, 1e-12),
    "log_loss": lambda x, label, e: (label - 1) * op.log(1 - x + e) - label * op.log(x + e),
    "log_loss_grad": lambda x, label, g, e: g * ((1 - label) / (1 - x + e) - label / (x + e)),
    "dot": lambda x, y: op.sum(x * y, axes=-1),
    "dot_grad": lambda x, y, g, *, outs: backward("multiply", g[..., None], [x, y], outs),
    "log_softmax": _log_softmax,
    "softmax_grad": _along(softmax_grad),
    "log_softmax_grad": _along(log_softmax_grad),
}
lower_all(_OF_FLOATS_WIDENED, dtypes.FLOATS, wide=True)


def _classes(label: Tensor, scores: Tensor, how: Group) -> tuple[Tensor, Tensor]:
    """Which labels count, and their classes, both with extent 1 on the axis."""
    label = reshaped(label, with_extent(scores.shape, how.axis % scores.ndim, 1))
    return losses.counted_labels(cast(label, dtypes.int64), scores.shape[how.axis], how.ignored)


_CROSS_ENTROPY = "soft normalize stable ignored axis"


@lowers("cross_entropy_with_softmax", grouped=_CROSS_ENTROPY, wide=True)
def _cross_entropy(logits: Tensor, label: Tensor, how: Group) -> Any:
    if not how.normalize:
        return "its input is probabilities"
    logs = _log_softmax(logits, how.axis)
    if how.soft:
        return op.exp(logs), -op.sum(logs * label, axes=how.axis, keepdims=True)
    counted, classes = _classes(label, logits, how)
    return op.exp(logs), op.where(counted, -op.gather(logs, classes, axis=how.axis), 0.0)


@lowers("cross_entropy_with_softmax_grad", grouped=_CROSS_ENTROPY, wide=True)
def _cross_entropy_grad(label: Tensor, softmax: Tensor, g: Tensor, how: Group) -> Any:
    if not how.normalize:
        return "its input is probabilities"
    if how.soft:
        return g * (softmax - label)
    counted, classes = _classes(label, softmax, how)
    return op.where(counted, losses.cross_entropy_grad(g, softmax, classes, how.axis), 0.0)


@lowers("sigmoid_cross_entropy_with_logits", wide=True)
def _logistic_loss(x: Tensor, label: Tensor, weight: Any, normalize: bool, ignored: int) -> Any:
    if weight is not None or normalize:
        return "it is weighted or normalised"
    return op.where(label == ignored, 0.0, losses.logistic_loss(x, label))


@lowers("sigmoid_cross_entropy_with_logits_grad", grouped="normalize ignored", wide=True)
def _logistic_loss_grad(x: Tensor, label: Tensor, weight: Any, g: Tensor, how: Group) -> Any:
    if weight is not None or how.normalize:
        return "it is weighted or normalised"
    return op.where(label == how.ignored, 0.0, g * (op.sigmoid(x) - label))


@lowers("huber_loss", wide=True)
def _huber_loss(x: Tensor, label: Tensor, delta: float) -> Any:
    residual = label - x
    return losses.huber(residual, delta), residual


@lowers("huber_loss_grad", wide=True)
def _huber_loss_grad(residual: Tensor, g: Tensor, delta: float) -> Any:
    slope = g * op.clip(residual, -delta, delta)
    return -slope, slope
