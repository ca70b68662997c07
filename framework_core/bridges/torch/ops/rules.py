"""PyTorch's rules for dtypes and dimensions."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from device_sdk.host import DType, DTypeError, InvalidArgumentError, Shape, dtypes, views
from framework_core.bridges.torch.tensors import DTYPES, TORCH_DTYPES
from framework_core.core.tensor import Tensor

_LEAST_MAXIMUM = 65504  # of any float dtype: float16's


def default_float() -> DType:
    return DTYPES[torch.get_default_dtype()]


def _category(dtype: DType) -> int:
    return 2 if dtype in dtypes.FLOATS else int(dtype in dtypes.INTEGERS)


@functools.cache
def _promoted(operands: frozenset[tuple[int, DType]]) -> DType:
    result = None
    for rank in sorted({rank for rank, _ in operands}):
        group = [TORCH_DTYPES[dtype] for each, dtype in operands if each == rank]
        dtype = DTYPES[functools.reduce(torch.promote_types, group)]
        if result is None or _category(dtype) > _category(result):
            result = dtype
    assert result is not None
    return result


def number_type(x: Any) -> DType:
    if isinstance(x, float):
        return default_float()
    return dtypes.bool_ if isinstance(x, bool) else dtypes.int64


def promoted(operands: Iterable[Any]) -> DType:
    """0-d tensors, and after them numbers, count only if they are of a higher category."""
    return _promoted(
        frozenset(
            (int(not x.shape), x.dtype) if isinstance(x, Tensor) else (2, number_type(x))
            for x in operands
            if x is not None
        )
    )


def fitted(x: Any, dtype: DType) -> Any:
    """Refuses a number that the dtype cannot hold. The host checks the range of integers."""
    if isinstance(x, float) and dtype in dtypes.INTEGERS and not math.isfinite(x):
        raise InvalidArgumentError(f"{x} does not fit {dtype}")
    is_large = type(x) in (int, float) and _LEAST_MAXIMUM < abs(x) < math.inf
    if is_large and dtype in dtypes.FLOATS and abs(x) > float(dtypes.finfo(dtype).max):
        raise InvalidArgumentError(f"{x} does not fit {dtype}")
    return x


def floating(x: Tensor) -> Tensor:
    if x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"it is not defined for {x.dtype}")
    return x


def as_mask(x: Tensor) -> Tensor:
    if x.dtype != dtypes.bool_:
        raise DTypeError("a mask holds bools")
    return x


def same_dtype(*operands: Tensor | None) -> None:
    if len({x.dtype for x in operands if x is not None}) > 1:
        raise DTypeError("the dtypes differ")


def axis_of(x: Tensor, dim: int) -> int:
    """A 0-d tensor counts as having one dimension."""
    return views.normalize_axis(dim, max(x.ndim, 1))


def axes_of(x: Tensor, dims: Any) -> Shape:
    """None and no dimensions both mean all."""
    axes = views.normalize_axes(None if dims in (None, []) else dims, max(x.ndim, 1))
    return axes if x.ndim else ()
