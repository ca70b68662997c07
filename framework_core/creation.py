"""Functions that make tensors. Default dtypes are NumPy's: int64, float64 and complex128."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk import Device, DTypeError, InvalidArgumentError, dtypes, get_device
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.errors import ScalarOverflowError
from device_sdk.runtime import transfer
from framework_core.tensor import Tensor, ops

DeviceLike = str | Device | None
ShapeLike = int | Sequence[int]


def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, a NumPy array, a number or nested lists. Host data is copied."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Tensor):
        moved = obj if device is None else obj.to_device(device)
        result = moved if dtype is None else astype(moved, dtype, copy=False)
        if copy is False and result is not obj:
            raise InvalidArgumentError("another dtype or device takes a copy, and copy is False")
        return astype(obj, obj.dtype) if copy and result is obj else result
    if copy is False:
        raise InvalidArgumentError("host data must be copied to a device, and copy is False")
    try:
        values = np.asarray(obj, dtype)
    except OverflowError as error:
        raise ScalarOverflowError(f"asarray: {error}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"asarray: {error}") from None
    except TypeError as error:
        raise DTypeError(f"asarray: {error}") from None
    values = values.astype(dtypes.as_dtype(values.dtype), copy=False)
    return transfer.from_host(Tensor, get_device(device), values)


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    result: Tensor = x if dtype == x.dtype and not copy else ops.cast(x, dtype=dtype)
    return result


def empty(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    layout = Layout(dtypes.as_dtype(dtype), views.as_shape(shape))
    return Tensor._allocate(get_device(device), layout)


def full(
    shape: ShapeLike, fill_value: complex, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    extents = views.as_shape(shape)
    result: Tensor = ops.copy(fill_value, shape=extents, dtype=dtype, device=get_device(device))
    return result


def zeros(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    if stop is None:
        start, stop = 0, start
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise InvalidArgumentError("arange needs finite bounds and a step other than 0")
    whole = all(isinstance(n, int | np.integer) for n in (start, stop, step))
    length = -((int(start) - int(stop)) // int(step)) if whole else math.ceil((stop - start) / step)
    natural = dtypes.int64 if whole else dtypes.float64
    dtype = natural if dtype is None else dtypes.as_dtype(dtype)
    working = dtypes.float32 if not whole and dtype in dtypes.FLOATS[:3] else natural
    values = ops.iota(length=max(length, 0), dtype=working, device=get_device(device))
    if (start, step) != (0, 1):
        values = ops.add(ops.multiply(values, step), start)
    return astype(values, dtype, copy=False)
