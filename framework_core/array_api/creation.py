"""Functions that make tensors. Default dtypes are NumPy's, or single precision without float64."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk.host import (
    DTypeError,
    InvalidArgumentError,
    Layout,
    ScalarOverflowError,
    dtypes,
    get_device,
    views,
)
from device_sdk.host.arguments import one_of
from framework_core.array_api.conversion import asarray, astype
from framework_core.array_api.data_types import default_dtype, result_type
from framework_core.array_api.manipulation import broadcast_to, reshape
from framework_core.core.arguments import DeviceLike, ShapeLike, checked, require_tensor
from framework_core.core.tensor import Tensor, op


@checked
def empty(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    target = get_device(device)
    dtype = default_dtype(float, target) if dtype is None else dtypes.as_dtype(dtype)
    return Tensor._allocate(target, Layout(dtype, views.as_shape(shape)))


@checked
def full(
    shape: ShapeLike, fill_value: complex | Tensor, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    if isinstance(fill_value, Tensor):
        fill_value = asarray(fill_value, device=device)
        device = fill_value.device
    if dtype is None and isinstance(fill_value, np.generic):
        dtype = fill_value.dtype
    return op.copy(fill_value, shape=views.as_shape(shape), dtype=dtype, device=get_device(device))


@checked
def zeros(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return op.copy(0.0, shape=views.as_shape(shape), dtype=dtype, device=get_device(device))


@checked
def ones(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return op.copy(1.0, shape=views.as_shape(shape), dtype=dtype, device=get_device(device))


def promoted(x1: Tensor | complex, x2: Tensor | complex) -> list[Tensor]:
    """Two operands, of which one may be a number, as tensors of their common dtype."""
    device = next((x.device for x in (x1, x2) if isinstance(x, Tensor)), None)
    if device is None:
        raise DTypeError("at least one operand must be a tensor")
    dtype = result_type(x1, x2)
    return [
        astype(x, dtype, copy=False)
        if isinstance(x, Tensor)
        else full((), x, dtype=dtype, device=device)
        for x in (x1, x2)
    ]


def _like(
    make: Callable[..., Tensor], x: Tensor, value: complex | Tensor, dtype: Any, device: DeviceLike
) -> Tensor:
    """What `make` gives for the shape of `x`; for a sharded `x`, `value` with its placements."""
    dtype, target = x.dtype if dtype is None else dtype, get_device(device or x.device)
    if x._is_sharded and target is x.device:
        return x._filled(value, dtypes.as_dtype(dtype))
    return make(x.shape, dtype=dtype, device=target)


@checked
def empty_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return _like(empty, x, 0.0, dtype, device)


@checked
def full_like(
    x: Tensor, /, fill_value: complex | Tensor, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    return _like(functools.partial(full, fill_value=fill_value), x, fill_value, dtype, device)


@checked
def zeros_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return _like(zeros, x, 0.0, dtype, device)


@checked
def ones_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return _like(ones, x, 1.0, dtype, device)


def _number(value: Any, *kinds: type) -> Any:
    number = value.item() if isinstance(value, Tensor | np.generic) else value
    if not isinstance(number, kinds):
        raise DTypeError(f"{value!r:.80} is not {' or '.join(kind.__name__ for kind in kinds)}")
    return number


def _wrapped(number: int) -> int:
    """The int64 with the same low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


@checked
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:
    given = (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = numbers = [_number(n, int, float) for n in given]
    whole = all(isinstance(n, int) for n in numbers)
    if stride == 0 or not (whole or all(map(math.isfinite, (stride, (end - first) / stride)))):
        raise InvalidArgumentError("it needs finite bounds and a step other than 0")
    length = max(0, -((first - end) // stride) if whole else math.ceil((end - first) / stride))
    if length >= 2**63:
        raise InvalidArgumentError(f"{length:.3g} elements are too many")
    default = default_dtype(int if whole else float, get_device(device))
    dtype = default if dtype is None else dtypes.as_dtype(dtype)
    ends = [first, first + (length - 1) * stride] if length else []
    limits = np.iinfo(dtype if dtype in dtypes.INTEGERS else dtypes.int64)
    fits = all(limits.min - 1 < n < limits.max + 1 for n in ends)
    if dtype in dtypes.INTEGERS and not fits:
        raise ScalarOverflowError(f"{ends[0]} to {ends[1]} does not fit {dtype}")
    if whole and fits:
        working, first, stride = dtypes.int64, _wrapped(first), _wrapped(stride)
    else:  # a device need not have float64
        working = dtypes.float32 if dtype in dtypes.FLOATS[:3] else dtypes.float64
    values = op.iota(length=length, dtype=working, device=get_device(device))
    if stride != 1 and length > 1:
        values *= stride
    if first != 0:
        values += first
    return astype(values, dtype, copy=False)


@checked
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """Worked out in double precision and uploaded, so that it is the same on every device."""
    if views.as_int(num, "num") < 0:
        raise InvalidArgumentError(f"num must not be negative, and is {num}")
    first, last = (_number(n, int, float, complex) * 1.0 for n in (start, stop))
    default = default_dtype(type(first + last), get_device(device))
    dtype = default if dtype is None else dtypes.as_dtype(dtype)
    return asarray(np.linspace(first, last, num, endpoint, dtype=dtype), device=device)


@checked
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:
    result = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype=dtype, device=device)
    corner = result[:, k:] if views.as_int(k, "k") >= 0 else result[-k:]
    diagonal = Layout(result.dtype, (min(corner.shape),), (result.shape[1] + 1,))
    corner._view(diagonal)[...] = 1
    return result


def _triangle(x: Tensor, k: int, keeps: Any) -> Tensor:
    if x.ndim < 2:
        raise InvalidArgumentError("it needs matrices")
    rows, columns = x.shape[-2:]
    k = max(-rows, min(views.as_int(k, "k"), columns))
    diagonal = arange(k, k + rows, device=x.device)[:, None]
    return op.where(keeps(arange(columns, device=x.device), diagonal), x, False)


@checked
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, k, op.less_equal)


@checked
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, k, op.greater_equal)


@checked
def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    axes = list(range(len(arrays)))
    if one_of(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = axes[:2][::-1]
    for x in arrays:
        require_tensor(x)
    shape = [arrays[axis].size for axis in axes]
    return tuple(
        op.copy(broadcast_to(reshape(x, (x.size,) + (1,) * (len(axes) - 1 - axis)), shape))
        for x, axis in zip(arrays, axes, strict=True)
    )
