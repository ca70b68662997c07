"""What the shim calls around a kernel's lowering: making its tensors, and taking its results."""

import contextlib
import ctypes
import traceback
from collections.abc import Callable

import numpy as np

from device_sdk import host
from device_sdk.host import Device, DType, Layout, Shape, dtypes
from device_sdk.host.bridging import foreign_fallback
from device_sdk.host.ops import Check
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op

#: Paddle's error codes, from which it makes the built-in exception of the same meaning.
_CODES = {
    MemoryError: 5,
    IndexError: 3,
    ValueError: 1,
    TypeError: 13,
    host.UnsupportedError: 9,
    BaseException: 10,
}
_INDEX, _VALUE = _CODES[IndexError], _CODES[ValueError]
#: The code and the text that the shim reports for a value check that has failed.
FAILED_CHECKS = {
    Check.DIVISOR: (_VALUE, "Integer division by zero encountered in floor_divide or remainder."),
    Check.PROBABILITY: (_VALUE, "bernoulli: each probability must lie in [0, 1]."),
    Check.BCE_INPUT: (_VALUE, "binary_cross_entropy: each input element must lie in [0, 1]."),
    Check.POSITION: (_INDEX, "An index is out of range: this op takes no negative index."),
}


def _layout(dtype: DType, shape: Shape, strides: Shape | None) -> Layout:
    return Layout(dtype, shape) if strides is None else Layout(dtype, shape, strides)


def _absent(device: Device, layout: Layout | None) -> Tensor | None:
    """An input without memory: it is empty, or a gradient kernel is to read only its shape."""
    if layout is None:
        return None
    return Tensor._fake(device, layout) if layout.size else Tensor._allocate(device, layout)


def _uploaded(device: Device, address: int, layout: Layout) -> Tensor:
    x = Tensor._allocate(device, layout)
    x._upload(ctypes.string_at(address + layout.low, layout.high - layout.low))
    return x


def fit(x: Tensor, expected: Layout | None) -> tuple[Tensor, str, Shape]:
    """Paddle decides the axes of extent 1, and the result decides all else."""
    if expected is not None and _core(expected.shape) == _core(x.shape):
        x = reshaped(x, expected.shape)
    return x, x.dtype.name, x.shape


def _core(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]


def adopt(x: Tensor) -> int:
    """The address of dense memory that nothing else refers to."""
    is_own = x._sharers <= 1 + (x._base is not None) and not x._offset and x._layout.contiguous
    return (x if is_own else op.copy(x))._give_address()


def _store(x: Tensor, address: int) -> None:
    target = Tensor._at(x.device, address, Layout(x.dtype, x.shape))
    if x._relation(target) != 1:
        op.copy(x, out=target)


def _fall_back(device: Device, name: str, operands: str, reason: str) -> Callable[[], None]:
    """Applies the fallback policy, and returns what ends the span."""
    span = contextlib.ExitStack()
    span.enter_context(
        foreign_fallback(device, f"paddle.{name}", f"Paddle's {name}({operands})", reason)
    )
    return span.close


def _convert(source: int, before: DType, target: int, after: DType, n: int) -> None:
    values = np.frombuffer(ctypes.string_at(source, n * before.itemsize), before)
    ctypes.memmove(target, dtypes.convert(values, after).tobytes(), n * after.itemsize)


def _explain(error: BaseException) -> tuple[int, str]:
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    if isinstance(error, host.Error | Warning):
        return code, "".join(traceback.format_exception_only(error)).strip()
    return code, "".join(traceback.format_exception(error)).strip()


#: In the order of the shim's `Hooks`, up to those of graphs/.
TENSOR_HOOKS = (dtypes.as_dtype, _layout, Tensor._at, _absent, _uploaded, fit, adopt, _store)
FALLBACK_HOOKS = (_fall_back, _explain, _convert)
