"""Small helpers that every family uses."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from device_sdk.host import DType, dtypes
from device_sdk.host.symbolic import symbols_of
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op, ops

T = TypeVar("T")


def run_op(name: str, *operands: Any, **keywords: Any) -> Any:
    """The default for a parameter `run`, in whose place ONNX passes one that takes host arrays."""
    return getattr(ops, name)(*operands, **keywords)


def cast(x: T, dtype: DType | None) -> T:
    """A tensor, a number or None. A number becomes the Python type that goes with the dtype."""
    if isinstance(x, Tensor):
        return x if dtype is None or x.dtype == dtype else ops.cast(x, dtype=dtype)
    kind: Any = float if dtype in dtypes.FLOATS else int if dtype in dtypes.INTEGERS else bool
    if kind is not bool and symbols_of(x) and isinstance(x, int | kind):
        return x * kind(1)  # type: ignore[no-any-return]
    return x if x is None else kind(x)


def working(dtype: DType) -> DType:
    """A result of several steps is rounded to a half type once."""
    return dtypes.float32 if dtype in dtypes.HALVES else dtype


def like_operands(gradients: Iterable[Any], operands: Iterable[Any]) -> tuple[Any, ...]:
    """Each gradient with its operand's shape and dtype, or None if either is absent."""
    return tuple(
        None if g is None or x is None else reshaped(cast(g, x.dtype), x.shape)
        for g, x in zip(gradients, operands, strict=True)
    )


def filled(value: Any, shape: Iterable[int], like: Tensor, dtype: DType | None = None) -> Tensor:
    dtype = like.dtype if dtype is None else dtype
    return op.copy(cast(value, dtype), shape=tuple(shape), dtype=dtype, device=like.device)


def iota(length: int, like: Tensor) -> Tensor:
    return op.iota(length=length, dtype=dtypes.int64, device=like.device)


def extreme_value(dtype: DType, *, highest: bool) -> Any:
    if dtype in dtypes.INTEGERS:
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype == dtypes.bool_ else math.inf if highest else -math.inf


def at_least_1d(x: Tensor) -> Tensor:
    """PyTorch and Paddle let axis 0 or -1 name the one element of a 0-d tensor."""
    return x if x.ndim else x[None]


def merged(x: Tensor, first: int = 0) -> Tensor:
    """With all the axes from `first` on as one."""
    if first == x.ndim - 1 >= 0:
        return x
    return reshaped(x, (*x.shape[:first], math.prod(x.shape[first:])))


def trailing(x: Any, count: int) -> Any:
    """A tensor or a host array, with that many more axes of 1."""
    return x[(..., *[None] * count)]


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`."""
    return reshaped(values, (values.size, *[1] * (x.ndim - 2)))


def channel_sum(g: Tensor) -> Tensor:
    return op.sum(g, axes=(0, *range(2, g.ndim)))
