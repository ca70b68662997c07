"""Losses of each element, and their gradients. A caller widens half types, and reduces."""

from framework_core.core.tensor import Tensor, op
from framework_core.lowering.indexing import nonnegative

#: The floor for a logarithm, so that a certain and wrong answer has a finite loss.
_LEAST_LOG = -100.0


def binary_cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    against, towards = (op.maximum(y, _LEAST_LOG) for y in (op.log1p(-x), op.log(x)))
    return (target - 1) * against - target * towards


def logistic_loss(x: Tensor, target: Tensor) -> Tensor:
    """The binary cross-entropy of logits."""
    return op.logaddexp(x, 0.0) - x * target


def huber(error: Tensor, delta: float) -> Tensor:
    size = abs(error)
    near = op.minimum(size, delta)
    return near * (size - near * 0.5)


def counted_labels(labels: Tensor, classes: int, ignored: int) -> tuple[Tensor, Tensor]:
    """Which labels count, and the labels as indices, with class 0 for those that do not."""
    counted = labels != ignored
    return counted, nonnegative(op.where(counted, labels, 0), classes)


def cross_entropy_grad(g: Tensor, softmax: Tensor, labels: Tensor, axis: int) -> Tensor:
    """That of the logits. `g` and `labels` have an extent of 1 on the axis."""
    return op.scatter_add(softmax, labels, -1.0, axis=axis) * g
