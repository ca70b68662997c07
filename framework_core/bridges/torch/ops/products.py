"""Matrix products."""

from typing import Any

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.bridges.torch.ops.rules import same_dtype
from framework_core.bridges.torch.ops.table import Function, lower_all, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast


def _product(a: Tensor, b: Tensor, *ranks: int) -> Tensor:
    same_dtype(a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise InvalidArgumentError("the shapes do not fit")
    return op.matmul(a, b)


def _scaled_sum(multiply: Function) -> Function:
    """`beta * x + alpha * product`, rounded once. With a beta of 0, NaN in `x` does not show."""

    def lowered(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
        same_dtype(x, a, b)
        total = multiply(widened(a), widened(b))
        term = fc.broadcast_to(widened(x), total.shape)
        total = total if alpha == 1 else total * cast(alpha, x.dtype)
        if beta != 0:
            total = total + (term if beta == 1 else term * cast(beta, x.dtype))
        return cast(total, x.dtype)

    return lowered


@lowers("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    is_layer = a.ndim == b.ndim == 2 and x.shape == b.shape[1:] and x.dtype in dtypes.FLOATS
    if is_layer and alpha == beta == 1:
        same_dtype(x, a, b)
        return op.linear(a, b, x)
    return _scaled_sum(lambda a, b: _product(a, b, 2, 2))(x, a, b, beta, alpha)


_PRODUCTS: dict[str, Function] = {
    "mm": lambda a, b: _product(a, b, 2, 2),
    "bmm": lambda a, b: _product(a, b, 3, 3),
    "mv": lambda a, b: _product(a, b, 2, 1),
    "dot vdot": lambda a, b: _product(a, b, 1, 1),
    "addmv": _scaled_sum(lambda a, b: _product(a, b, 2, 1)),
    "baddbmm": _scaled_sum(lambda a, b: _product(a, b, 3, 3)),
    "addbmm": _scaled_sum(lambda a, b: op.sum(_product(a, b, 3, 3), axes=0)),
}
lower_all(_PRODUCTS)
