"""Factories, views and rearrangements. Eagerly, PyTorch makes views without the bridge."""

import math
from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import Device, InvalidArgumentError, Layout, dtypes
from framework_core.array_api.manipulation import along
from framework_core.bridges.torch.ops.table import (
    FILLS,
    Declined,
    Function,
    axes_of,
    axis_of,
    cast,
    default_float,
    filled,
    fitted,
    lifted,
    lower_all,
    lowers,
    number_type,
    promoted,
    working,
)
from framework_core.core.tensor import Tensor, op


@lowers("cat")
def _cat(parts: list[Tensor], dim: int) -> Any:
    dtype = promoted(map(lifted, parts))
    kept = [x for x in parts if x.shape != (0,)]  # which PyTorch allows beside any shape
    if not all(x.shape for x in parts):
        raise InvalidArgumentError("a 0-d tensor cannot be concatenated")
    return fc.concat([cast(x, dtype) for x in kept], axis=dim) if kept else cast(parts[0], dtype)


@lowers("constant_pad_nd")
def padded(x: Tensor, widths: list[int], value: Any) -> Tensor:
    """`widths` has the last axis's first. A negative one crops."""
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise InvalidArgumentError("there must be two widths for each axis")
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2)
    pairs += reversed(list(zip(widths[::2], widths[1::2], strict=True)))
    axes = list(zip(x.shape, pairs, strict=True))
    if any(n + min(a, 0) + min(b, 0) < 0 for n, (a, b) in axes):
        raise InvalidArgumentError("it crops more than there is")
    kept = x[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in axes)]
    if max(widths, default=0) <= 0:
        return kept
    result = filled(fitted(value, x.dtype), [n + a + b for n, (a, b) in axes], x)
    result[tuple(slice(max(a, 0), n + a + min(b, 0)) for n, (a, b) in axes)] = kept
    return result


@lowers("roll")
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Any:
    if len(shifts) != max(len(dims), 1):
        raise InvalidArgumentError("there must be a shift for each dimension")
    return fc.roll(x, shifts, axis=dims or None) if x.size else x


def _filler(value: Any, shape: Sequence[int], dtype: Any) -> Any:
    """PyTorch lets a single element of a half type overflow."""
    return fitted(value, dtype if math.prod(shape) > 1 else working(dtype))


def _fill(x: Tensor, value: Any = 0) -> Any:
    if isinstance(value, Tensor) and value.shape:
        raise InvalidArgumentError("the value must be 0-d")
    return filled(_filler(value, x.shape, x.dtype), x.shape, x)


lower_all(
    {
        "fill.Scalar fill.Tensor zero": _fill,
        "flip": lambda x, dims: fc.flip(x, axis=axes_of(x, dims)) if dims else x,
        "tril": lambda x, k: fc.tril(x, k=k),
        "triu": lambda x, k: fc.triu(x, k=k),
    }
)


def _arange(start: Any, end: Any, step: Any, dtype: Any, _: Any, device: Device, *__: Any) -> Any:
    dtype = promoted([0, start, end, step]) if dtype is None else dtype
    if (end - start) * step < 0:
        raise InvalidArgumentError("the bounds disagree with the step's sign")
    if dtype in dtypes.INTEGERS and not all(isinstance(x, int) for x in (start, end, step)):
        raise Declined("it makes integers from fractions")
    return fc.arange(start, end, step, dtype=dtype, device=device)


def _linspace(start: Any, end: Any, count: int, dtype: Any, _: Any, device: Device) -> Any:
    if dtype not in dtypes.FLOATS:
        raise Declined("it makes integers from fractions")
    start, end = fitted(start, dtype), fitted(end, dtype)
    return cast(fc.linspace(start, end, count, dtype=working(dtype), device=device), dtype)


FILLS["arange.start_out"] = _arange
FILLS["linspace.out"] = _linspace
FILLS["eye.m_out"] = lambda n, m, dtype, _, device: fc.eye(n, m, dtype=dtype, device=device)
FILLS["eye.out"] = lambda n, dtype, _, device: fc.eye(n, dtype=dtype, device=device)


def _full(shape: Any, value: Any, dtype: Any, _: Any, device: Device, *__: Any) -> Any:
    dtype = number_type(value) if dtype is None else dtype
    value = _filler(value, shape, dtype)
    return op.copy(cast(value, dtype), shape=tuple(shape), dtype=dtype, device=device)


def _expand(x: Tensor, shape: list[int], *_: Any) -> Any:
    old = (*[1] * (len(shape) - x.ndim), *x.shape)
    return fc.broadcast_to(x, [m if n == -1 else n for n, m in zip(shape, old, strict=True)])


def _squeeze(x: Tensor, dims: Any = None) -> Any:
    axes = () if dims == [] else axes_of(x, dims)
    return fc.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


def _transpose(x: Tensor, a: int = 0, b: int = -1) -> Any:
    swapped = {axis_of(x, a): axis_of(x, b), axis_of(x, b): axis_of(x, a)}
    return fc.permute_dims(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Any:
    return along(x, axis_of(x, dim), slice(start, end, step))


def _split(x: Tensor, sizes: list[int], dim: int) -> Any:
    return tuple(_slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1]), 1) for i in range(len(sizes)))


def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Any:
    x = fc.moveaxis(x, (dim1, dim2), (-2, -1))
    x = x[..., offset:] if offset >= 0 else x[..., -offset:, :]
    *outer, down, across = x._layout.strides
    return x._view(Layout(x.dtype, (*x.shape[:-2], min(x.shape[-2:])), (*outer, down + across)))


def _select(x: Tensor, dim: int, index: int) -> Any:
    return along(x, axis_of(x, dim), index)


def _replacing(view: Function) -> Function:
    def lowered(x: Tensor, source: Tensor, *where: Any) -> Any:
        result = op.copy(x)
        view(result, *where)[...] = cast(source, x.dtype)
        return result

    return lowered


def _or(dtype: Any, default: Any) -> Any:
    return default if dtype is None else dtype


# fmt: off
lower_all({
    "view _unsafe_view": fc.reshape,
    "permute": fc.permute_dims,
    "unsqueeze": fc.expand_dims,
    "expand": _expand,
    "squeeze squeeze.dim squeeze.dims": _squeeze,
    "t transpose.int": _transpose,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split_with_sizes": _split,
    "diagonal": _diagonal,
    "alias detach": lambda x: x,
    "slice_scatter": _replacing(_slice),
    "select_scatter": _replacing(_select),
    "diagonal_scatter": _replacing(_diagonal),
    "_to_copy": lambda x, dtype, *_: cast(x, _or(dtype, x.dtype)),
    "copy": lambda x, source, _: op.copy(cast(source, x.dtype), shape=x.shape),
    "repeat": fc.tile,
    "full": _full,
    "full_like": lambda x, value, dtype, *_: _full(
        x.shape, value, _or(dtype, x.dtype), None, x.device),
    "scalar_tensor": lambda value, dtype, *rest: _full(
        [], value, _or(dtype, default_float()), *rest),
    "empty.memory_format": lambda shape, dtype, *rest: _full(
        shape, 0, _or(dtype, default_float()), *rest),
    "empty_permuted empty_strided": lambda shape, _, dtype, *rest: _full(
        shape, 0, _or(dtype, default_float()), *rest),
    "arange.start_step": _arange,
    "sym_size.int": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
    "_assert_tensor_metadata": lambda *_: None,
}, is_eager=False)
# fmt: on
lowers("clone lift_fresh_copy", is_eager=False, is_pointwise=True)(lambda x, *_: op.copy(x))
