"""The losses for which PyTorch's decomposition does not do what its kernel does."""

from typing import Any

from device_sdk.host.ops import Check
from framework_core.bridges.torch.ops.table import cast, floating, lowers, same_dtype
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import guarded, is_probability, require
from framework_core.lowering.losses import binary_cross_entropy

_MEAN, _SUM = 1, 2


@lowers("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Any:
    same_dtype(floating(x), target)
    require(x.shape == target.shape, "the shapes differ")
    p, t = (
        guarded(widened(y), is_probability(y), check)
        for y, check in ((x, Check.BCE_INPUT), (target, Check.BCE_TARGET))
    )
    loss = binary_cross_entropy(p, t)
    if weight is not None:
        loss = loss * cast(weight, loss.dtype)
    if reduction in (_MEAN, _SUM):
        loss = op.mean(loss) if reduction == _MEAN else op.sum(loss)
    return cast(loss, x.dtype)
