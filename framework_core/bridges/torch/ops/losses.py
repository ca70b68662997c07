"""The losses for which PyTorch's decomposition does not do what its kernel does."""

from typing import Any

from device_sdk.host import InvalidArgumentError
from framework_core.bridges.torch.checks import Check, require
from framework_core.bridges.torch.ops.table import cast, floating, lowers, same_dtype, wide
from framework_core.core.tensor import Tensor, op

_MEAN, _SUM = 1, 2
#: PyTorch's floor for a logarithm, so that a certain and wrong answer has a finite loss.
_LEAST_LOG = -100.0


@lowers("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Any:
    same_dtype(floating(x), target)
    if x.shape != target.shape:
        raise InvalidArgumentError("the shapes differ")
    p, t = (
        require((y >= 0) & (y <= 1), check, wide(y))
        for y, check in ((x, Check.BCE_INPUT), (target, Check.BCE_TARGET))
    )
    loss = (t - 1) * op.maximum(op.log1p(-p), _LEAST_LOG) - t * op.maximum(op.log(p), _LEAST_LOG)
    if weight is not None:
        loss = loss * cast(weight, loss.dtype)
    if reduction in (_MEAN, _SUM):
        loss = op.mean(loss) if reduction == _MEAN else op.sum(loss)
    return cast(loss, x.dtype)
