"""Matrix and tensor products."""

import math
from collections.abc import Sequence

from device_sdk.host import InvalidArgumentError, dtypes, views
from framework_core.array_api.conversion import astype
from framework_core.array_api.data_types import result_type
from framework_core.array_api.elementwise import conj
from framework_core.array_api.manipulation import moveaxis, permute_dims, reshape
from framework_core.core.arguments import checked
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op


@checked
def matrix_transpose(x: Tensor, /) -> Tensor:
    return x.mT


@checked
def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    if not isinstance(axes, Sequence):
        if (count := views.as_int(axes, "axes")) < 0:
            raise InvalidArgumentError(f"axes must not be negative, and is {count}")
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise InvalidArgumentError(f"axes is a count or two lists of axes, not {axes}")
    summed1 = views.normalize_axes(axes[0], x1.ndim)
    summed2 = views.normalize_axes(axes[1], x2.ndim)
    inner1, inner2 = [x1.shape[a] for a in summed1], [x2.shape[a] for a in summed2]
    if inner1 != inner2:
        raise InvalidArgumentError(f"the contracted extents {inner1} and {inner2} differ")
    left = permute_dims(x1, [*(a for a in range(x1.ndim) if a not in summed1), *summed1])
    right = permute_dims(x2, [*summed2, *(a for a in range(x2.ndim) if a not in summed2)])
    rows, columns = left.shape[: x1.ndim - len(inner1)], right.shape[len(inner1) :]
    m, k, n = map(math.prod, (rows, inner1, columns))
    return reshape(reshape(left, (m, k)) @ reshape(right, (k, n)), rows + columns)


@checked
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along `axis`."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise InvalidArgumentError(f"the extents {a.shape[-1]} and {b.shape[-1]} differ")
    terms = widened(conj(a) if a.dtype in dtypes.COMPLEX else a) * widened(b)
    return astype(op.sum(terms, axes=-1), result_type(a, b), copy=False)
