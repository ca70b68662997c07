"""Turns what a user has into a tensor, and a tensor into one of another dtype."""

from typing import Any

import numpy as np

from device_sdk.host import (
    DType,
    DTypeError,
    HostArray,
    InvalidArgumentError,
    ScalarOverflowError,
    dtypes,
    get_device,
)
from framework_core.array_api.data_types import default_dtype
from framework_core.array_api.manipulation import stack
from framework_core.core import dlpack
from framework_core.core.arguments import DeviceLike, checked
from framework_core.core.tensor import Tensor, op

_NUMBERS = {bool, int, float, complex}
_MAX_NESTING = 16
#: What holds the narrow types of ml_dtypes (int4, the float8 family) exactly.
_WIDER = (dtypes.UNSIGNED[0], dtypes.SIGNED[0], dtypes.float32)


def _first_tensor(obj: Any, depth: int = 0) -> Tensor | None:
    if not isinstance(obj, list | tuple):
        return obj if isinstance(obj, Tensor) else None
    if depth == _MAX_NESTING:
        raise InvalidArgumentError(f"the lists are nested more than {_MAX_NESTING} deep")
    if not set(map(type, obj)) <= _NUMBERS:
        for item in obj:
            if (found := _first_tensor(item, depth + 1)) is not None:
                return found
    return None


def _holds_only_numbers(obj: Any) -> bool:
    """Python's own, which have no dtype to keep."""
    if isinstance(obj, list | tuple):
        return all(map(_holds_only_numbers, obj))
    return type(obj) in _NUMBERS


def _host_values(obj: Any, dtype: DType | None, copy: bool | None) -> HostArray:
    if hasattr(obj, "__dlpack__") and not isinstance(obj, np.ndarray):
        try:
            obj = dlpack.host_array(obj, copy)
        except dlpack.SharingError:
            if not hasattr(obj, "__array__"):
                raise
    source = memoryview(obj) if isinstance(obj, bytes) else obj
    try:
        values = np.asarray(source, dtype, copy=False if copy is False else None)
    except OverflowError as error:
        raise ScalarOverflowError(str(error)) from None
    except (ValueError, RuntimeError) as error:
        reason = "this takes a copy, and copy is False" if copy is False else str(error)
        raise InvalidArgumentError(reason) from error
    except TypeError as error:
        raise DTypeError(str(error)) from None
    if values.dtype.kind in "OSU":
        raise DTypeError(f"this {type(obj).__name__} holds other things than 64-bit numbers")
    narrow = values.dtype.type.__module__ == "ml_dtypes" and values.dtype.itemsize == 1
    if narrow and copy is not False:
        return values.astype(next(d for d in _WIDER if np.can_cast(values.dtype, d)))
    return values


@checked
def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, another library's array, a buffer, a number or nested lists.

    Host data is copied, because a device reads it later. `copy=False` shares it, or raises.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Tensor):
        target = obj.device if device is None else get_device(device)
        dtype = obj.dtype if dtype is None else dtype
        if copy is False and (dtype, target) != (obj.dtype, obj.device):
            raise dlpack.SharingError("another dtype or device takes a copy, and copy is False")
        return astype(obj, dtype, copy=bool(copy), device=target)
    if copy is not False and (first := _first_tensor(obj)) is not None:
        target = first.device if device is None else get_device(device)
        return stack([asarray(item, dtype=dtype, device=target) for item in obj])
    values, target = _host_values(obj, dtype, copy), get_device(device)
    if dtype is None and not target.info.has_float64 and _holds_only_numbers(obj):
        values = dtypes.convert(values, default_dtype(values.dtype, target))
    return dlpack.from_host(values, target, copy is not False)


@checked
def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of `x` where the plugin imports host memory, else a copy."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    return dlpack.from_host(dlpack.host_array(x, copy), get_device(device), copy)


@checked
def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    moved = x if device is None else x.to_device(device)
    return op.cast(moved, dtype=dtype) if dtype != x.dtype or (copy and moved is x) else moved
