"""Factories, views and rearrangements. Eagerly, PyTorch makes views without the bridge."""

import math
from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import Device, InvalidArgumentError, Layout, dtypes
from framework_core.array_api.manipulation import along
from framework_core.bridges.torch.ops.rules import (
    axes_of,
    axis_of,
    default_float,
    fitted,
    number_type,
    promoted,
)
from framework_core.bridges.torch.ops.table import FILLS, Declined, Function, lower_all, lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import at_least_1d, cast, filled, working
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded


@lowers("cat")
def _cat(parts: list[Tensor], dim: int) -> Any:
    dtype = promoted(map(at_least_1d, parts))
    kept = [x for x in parts if x.shape != (0,)]  # which PyTorch allows beside any shape
    require(all(x.shape for x in parts), "a 0-d tensor cannot be concatenated")
    return fc.concat([cast(x, dtype) for x in kept], axis=dim) if kept else cast(parts[0], dtype)


@lowers("constant_pad_nd")
def pad(x: Tensor, widths: list[int], value: Any) -> Tensor:
    """`widths` has the last axis's first. A negative one crops."""
    require(len(widths) in range(0, 2 * x.ndim + 1, 2), "there must be two widths for each axis")
    pairs = {x.ndim - 1 - i // 2: (widths[i], widths[i + 1]) for i in range(0, len(widths), 2)}
    fits = all(x.shape[axis] + min(a, 0) + min(b, 0) >= 0 for axis, (a, b) in pairs.items())
    require(fits, "it crops more than there is")
    adds = max(widths, default=0) > 0
    return padded(x, pairs, cast(fitted(value, x.dtype), x.dtype) if adds else 0)


@lowers("roll")
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Any:
    require(len(shifts) == max(len(dims), 1), "there must be a shift for each dimension")
    return fc.roll(x, shifts, axis=dims or None) if x.size else x


def _filler(value: Any, shape: Sequence[int], dtype: Any) -> Any:
    """PyTorch lets a single element of a half type overflow."""
    return fitted(
        value, working(dtype) if dtype in dtypes.HALVES and math.prod(shape) < 2 else dtype
    )


def _fill(x: Tensor, value: Any = 0) -> Any:
    if isinstance(value, Tensor) and value.shape:
        raise InvalidArgumentError("the value must be 0-d")
    return filled(_filler(value, x.shape, x.dtype), x.shape, x)


lowers("fill.Scalar fill.Tensor zero")(_fill)
lowers("flip")(lambda x, dims: fc.flip(x, axis=axes_of(x, dims)) if dims else x)
lowers("tril")(lambda x, k: fc.tril(x, k=k))
lowers("triu")(lambda x, k: fc.triu(x, k=k))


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


def _logspace(start: Any, end: Any, count: int, base: float, dtype: Any, *rest: Any) -> Any:
    return cast(op.pow(float(base), _linspace(start, end, count, working(dtype), *rest)), dtype)


FILLS["logspace.out"] = _logspace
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


def _full_of_floats(shape: Any, value: Any, dtype: Any, *rest: Any) -> Any:
    return _full(shape, value, _or(dtype, default_float()), *rest)


_IN_GRAPHS: dict[str, Function] = {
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
        x.shape, value, _or(dtype, x.dtype), None, x.device
    ),
    "scalar_tensor": lambda *given: _full_of_floats([], *given),
    "empty.memory_format": lambda shape, *rest: _full_of_floats(shape, 0, *rest),
    "empty_permuted empty_strided": lambda shape, _, *rest: _full_of_floats(shape, 0, *rest),
    "arange.start_step": _arange,
    "sym_size.int": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
    "_assert_tensor_metadata": lambda *_: None,
}
lower_all(_IN_GRAPHS, is_eager=False)
lowers("clone lift_fresh_copy", is_eager=False, is_pointwise=True)(lambda x, *_: op.copy(x))
