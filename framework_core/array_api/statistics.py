"""Reductions and scans, with the Array API's keywords and result dtypes."""

import math
from collections.abc import Callable
from typing import Any

from device_sdk.host import InvalidArgumentError, dtypes, views
from device_sdk.host.views import with_extent
from framework_core.array_api import long_products
from framework_core.array_api.conversion import asarray, astype
from framework_core.array_api.creation import full
from framework_core.array_api.data_types import default_dtype
from framework_core.array_api.elementwise import imag, real
from framework_core.array_api.manipulation import along, broadcast_to, concat, reshape
from framework_core.core.arguments import Axes, checked
from framework_core.core.formula import Rule, as_one_step, unrecorded, widened
from framework_core.core.tensor import Tensor, op


def _accumulated(x: Tensor, dtype: Any) -> Tensor:
    """The operand in the dtype of its sum: integers and bools widen to 64 bits."""
    if dtype is None and x.dtype in dtypes.BITS:
        dtype = dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64
    return x if dtype is None else astype(x, dtype, copy=False)


def _inexact(x: Tensor) -> Tensor:
    return astype(x, default_dtype(float, x.device)) if x.dtype in dtypes.BITS else x


@checked
def sum(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return op.sum(_accumulated(x, dtype), axes=axis, keepdims=keepdims)


@checked
def prod(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return product(_accumulated(x, dtype), axes=axis, keepdims=keepdims)


_PRODUCT = Rule(
    lambda g, x, axes, shape: long_products.product_gradient(reshape(g, shape), x, axes), wide=True
)


def product(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """As the catalogue's `prod`, but no partial product of floats overflows or underflows."""
    over = views.normalize_axes(axes, x.ndim)
    if x.dtype not in dtypes.INEXACT or not x.size:
        return op.prod(x, axes=axes, keepdims=keepdims)
    dtype = x.dtype
    if dtype in dtypes.HALVES:  # under autocast, the op gives float32
        dtype = op.prod(full(0, 1, dtype=dtype, device=x.device)).dtype
    with unrecorded():
        kept = long_products.product(widened(x), over)
        shape = [n for axis, n in enumerate(kept.shape) if keepdims or axis not in over]
        result = astype(reshape(kept, shape), dtype)
    return as_one_step("prod", _PRODUCT, result, {"x": x}, axes=over, shape=kept.shape)


def integer_mean(
    x: Any, axes: Axes = None, keepdims: bool = False, run: Callable[..., Any] | None = None
) -> Any:
    """The exact mean, truncated, in the integer dtype of `x`. `run` calls an op by its name."""
    run = run or (lambda name, *operands, **keywords: getattr(op, name)(*operands, **keywords))
    count = math.prod(x.shape[axis] for axis in views.normalize_axes(axes, x.ndim))
    over: dict[str, Any] = {"axes": axes, "keepdims": keepdims}
    if x.dtype.itemsize < 8:
        whole, rest = 0, run("sum", run("cast", x, dtype=dtypes.int64), **over)
    else:  # there is no wider type for the sum, so the terms are divided first
        whole, rest = (run("sum", run(f, x, count), **over) for f in ("floor_divide", "remainder"))
    floor = run("add", whole, run("floor_divide", rest, count))
    inexact = run("not_equal", run("remainder", rest, count), 0)
    truncated = run("add", floor, run("bitwise_and", run("less", floor, 0), inexact))
    return run("cast", truncated, dtype=x.dtype)


@checked
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return op.mean(_inexact(x), axes=axis, keepdims=keepdims)


def _variance(x: Tensor, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        a, b = (_variance(part(x), axis, correction, keepdims) for part in (real, imag))
        return a + b
    x = widened(_inexact(x))
    centred = x - op.mean(x, axes=axis, keepdims=True)
    freedom = math.prod(x.shape[a] for a in views.normalize_axes(axis, x.ndim)) - correction
    squares = op.sum(centred * centred, axes=axis, keepdims=keepdims)
    return squares / (freedom * 1.0 if freedom > 0 else math.nan)


def narrowed(result: Tensor, x: Tensor) -> Tensor:
    return astype(result, x.dtype, copy=False) if x.dtype in dtypes.HALVES else result


@checked
def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return narrowed(_variance(x, axis, correction, keepdims), x)


@checked
def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return narrowed(op.sqrt(_variance(x, axis, correction, keepdims)), x)


@checked
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return op.max(x, axes=axis, keepdims=keepdims)


@checked
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return op.min(x, axes=axis, keepdims=keepdims)


@checked
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return op.any(x, axes=axis, keepdims=keepdims)


@checked
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return op.all(x, axes=axis, keepdims=keepdims)


@checked
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(astype(x, dtypes.bool_, copy=False), axis=axis, keepdims=keepdims)


def _position(find: Callable[..., Tensor], x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(find(reshape(x, -1)), (1,) * x.ndim if keepdims else ())
    return find(x, axis=axis, keepdims=keepdims)


@checked
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(op.argmax, x, axis, keepdims)


@checked
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(op.argmin, x, axis, keepdims)


_RUNNING_PRODUCT = Rule(long_products.running_product_gradient, wide=True)


def running_product(x: Tensor, *, axis: int, recovers: bool = False) -> Tensor:
    """What a loop gives, which accumulates half types in float32.

    If it `recovers`, the loop's accumulator has no limit to its range.
    """
    axis = views.normalize_axis(axis, x.ndim)
    if x.dtype not in dtypes.INEXACT or not x.size:
        (result,) = long_products.scan(lambda a, b: [a[0] * b[0]], [x], axis)
        return astype(result, x.dtype, copy=result is x)
    with unrecorded():
        result = long_products.running_product(widened(x), axis, recovers=recovers)
        result = narrowed(result, x)
    return as_one_step("cumulative_prod", _RUNNING_PRODUCT, result, {"x": x}, axis=axis)


def _scan(scan: Callable[..., Tensor], x: Tensor, axis: int | None, initial: int | None) -> Tensor:
    if axis is None:
        if x.ndim > 1:
            raise InvalidArgumentError("axis must be given for more than one dimension")
        x, axis = reshape(x, -1), 0
    axis = views.normalize_axis(axis, x.ndim)
    result = scan(x, axis=axis)
    if initial is None:
        return result
    first = full(with_extent(x.shape, axis, 1), initial, dtype=x.dtype, device=x.device)
    return concat([first, result], axis=axis)


@checked
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _scan(op.cumsum, _accumulated(x, dtype), axis, 0 if include_initial else None)


@checked
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _scan(running_product, _accumulated(x, dtype), axis, 1 if include_initial else None)


@checked
def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | complex | None = None,
    append: Tensor | complex | None = None,
) -> Tensor:
    axis = views.normalize_axis(axis, x.ndim)
    if views.as_int(n, "n") < 0:
        raise InvalidArgumentError(f"n must not be negative, and is {n}")
    parts = [asarray(part, device=x.device) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1 or n == 0:
        edge = with_extent(x.shape, axis, 1)
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    difference = op.not_equal if x.dtype == dtypes.bool_ else op.subtract
    for _ in range(n):
        x = difference(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    return x
