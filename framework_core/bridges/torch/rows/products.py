"""Matrix products."""

from typing import Any

import framework_core as fc
from device_sdk import InvalidArgumentError, dtypes
from framework_core.bridges.torch.rows.table import (
    cast,
    row,
    rows,
    same_dtype,
)
from framework_core.tensor import Tensor, op


def _product(a: Tensor, b: Tensor, *ranks: int) -> Tensor:
    same_dtype(a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise InvalidArgumentError("the shapes do not fit")
    return op.matmul(a, b)


def _plus(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Any:
    """With a beta of 0, NaN in `x` does not show."""
    same_dtype(x, product)
    x = fc.broadcast_to(x, product.shape)
    product = product if alpha == 1 else product * cast(alpha, x.dtype)
    return product if beta == 0 else product + (x if beta == 1 else x * cast(beta, x.dtype))


@row("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    is_layer = a.ndim == b.ndim == 2 and x.shape == b.shape[1:] and x.dtype in dtypes.FLOATS
    if is_layer and alpha == beta == 1:
        same_dtype(x, a, b)
        return op.linear(a, b, x)
    return _plus(x, _product(a, b, 2, 2), beta, alpha)


rows(
    {
        "mm": lambda a, b: _product(a, b, 2, 2),
        "bmm": lambda a, b: _product(a, b, 3, 3),
        "mv": lambda a, b: _product(a, b, 2, 1),
        "dot vdot": lambda a, b: _product(a, b, 1, 1),
        "addmv": lambda x, a, b, *factors: _plus(x, _product(a, b, 2, 1), *factors),
        "baddbmm": lambda x, a, b, *factors: _plus(x, _product(a, b, 3, 3), *factors),
        "addbmm": lambda x, a, b, *factors: _plus(
            x, op.sum(_product(a, b, 3, 3), axes=0), *factors
        ),
    }
)
