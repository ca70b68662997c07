"""Indexing and assignment with integer arrays and masks, by NumPy's rules."""

import math
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import HostArray, InvalidArgumentError, OutOfRangeError, Shape, dtypes, views
from device_sdk.host.ops import check_indices, trim
from framework_core.array_api.conversion import asarray, astype
from framework_core.array_api.manipulation import broadcast_to, moveaxis, reshape
from framework_core.core import hooks
from framework_core.core.arguments import checked
from framework_core.core.tensor import Tensor, op, ops

_ALL = slice(None)


@checked
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """An index out of range raises `IndexError`, at the latest when the stream is waited for."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    return op.take(x, indices, axis=axis)


@checked
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    return op.gather(x, indices, axis=axis)


def flat_nonzero(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero. It waits for their number."""
    positions: Tensor = trim(*ops.nonzero(x))
    return positions


@checked
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero. It waits for their number."""
    if not x.shape:
        raise InvalidArgumentError("it is not defined for a 0-d tensor")
    positions = flat_nonzero(x)
    coordinates = []
    for extent in x.shape[:0:-1]:
        coordinates.append(positions % extent)
        positions = positions // extent
    return positions, *coordinates[::-1]


class _Index(NamedTuple):
    """One array of a key, as positions in the axes that it covers, flattened."""

    positions: Tensor
    extent: int
    trusted: bool  # known to lie in [0, extent)


class _Selection(NamedTuple):
    """What a key selects: `positions` along the axes of `view` from `axis` on, flattened."""

    view: Tensor
    flat_shape: Shape
    axis: int
    positions: Tensor


def _parsed(item: Any) -> Any:
    """An item of a key as None, an ellipsis, a slice, an int, a tensor or a NumPy array."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    is_array = hasattr(item, "__len__") or isinstance(item, bool | np.bool_)
    if not is_array and hasattr(item, "__index__"):
        return views.as_int(item, "an index")
    if not isinstance(item, Tensor):
        try:
            array = np.asarray(item)
        except ValueError as error:
            raise InvalidArgumentError(f"an index is not an array: {error}") from None
        item = array if array.size or array is item else array.astype(dtypes.int64)
    if item.dtype.kind not in "biu":
        raise OutOfRangeError(
            f"an index is an integer, a slice, None, an ellipsis, or an array of integers or "
            f"bools, not of {item.dtype}"
        )
    return item


def _rank(item: Any) -> int:
    """How many axes an item of a key uses up."""
    if isinstance(item, Tensor | np.ndarray) and item.dtype == dtypes.bool_:
        return item.ndim
    return item is not None and item is not ...


def _index(x: Tensor, item: Tensor | HostArray, covered: Shape) -> _Index:
    extent = math.prod(covered)
    if item.dtype == dtypes.bool_:
        if item.shape != covered and item.size:
            raise OutOfRangeError(f"a mask of shape {item.shape} does not match axes of {covered}")
        found = flat_nonzero(item) if isinstance(item, Tensor) else np.flatnonzero(item)
        return _Index(asarray(found, device=x.device), extent, True)
    if isinstance(item, Tensor):
        return _Index(item.to_device(x.device), extent, False)
    check_indices(item, extent)
    return _Index(
        asarray(item.astype(dtypes.int64) % max(extent, 1), device=x.device), extent, True
    )


def _combined(indices: list[_Index]) -> Tensor:
    """Positions in the product of the indices' axes."""
    if len(indices) == 1:
        return indices[0].positions
    try:
        shape = views.broadcast_shapes(*(index.positions.shape for index in indices))
    except InvalidArgumentError as error:
        raise OutOfRangeError(f"the indices' {error}") from None
    total: Any = 0
    valid: Any = True
    for positions, extent, trusted in indices:
        if not trusted and 0 not in shape:
            # The take is there to report a bad index against its own axis.
            op.take(broadcast_to(op.copy(False, device=positions.device), extent), positions)
            positions = astype(positions, dtypes.int64, copy=False)
            valid = valid & (positions >= -extent) & (positions < extent)
            positions = positions % extent
        total = total * extent + astype(positions, dtypes.int64, copy=False)
    # A bad index stays bad, instead of landing on another element.
    beyond = math.prod(index.extent for index in indices)
    combined: Tensor = total if valid is True else op.where(valid, total, beyond)
    return combined


def _select(x: Tensor, items: list[Any]) -> _Selection:
    unnamed = x.ndim - sum(map(_rank, items))
    if unnamed < 0 or sum(item is ... for item in items) > 1:
        raise OutOfRangeError("too many indices")
    basic: list[Any] = []
    indices: list[_Index] = []
    axes: list[int] = []  # of the view, which the arrays cover
    places: list[int] = []  # in the key, of the arrays and the integers
    start = source = target = 0
    for place, item in enumerate(items):
        used = unnamed if item is ... else _rank(item)
        if isinstance(item, Tensor | np.ndarray | int):
            start = start if places else target
            places.append(place)
        if isinstance(item, Tensor | np.ndarray):
            indices.append(_index(x, item, x.shape[source : source + used]))
            basic += [_ALL] * used
            axes += range(target, target + used)
        else:
            basic.append(item)
        source += used
        target += 1 if item is None else 0 if isinstance(item, int) else used
    # The selected axes stay in place if the key names them side by side, and else come first.
    axis = start if places[-1] - places[0] < len(places) else 0
    view = moveaxis(x[tuple(basic)], axes, list(range(axis, axis + len(axes))))
    extent = math.prod(index.extent for index in indices)
    flat_shape = (*view.shape[:axis], extent, *view.shape[axis + len(axes) :])
    return _Selection(view, flat_shape, axis, _combined(indices))


def _items(key: Any) -> tuple[list[Any], bool]:
    """The key's items, and whether any is an array."""
    items = [_parsed(item) for item in (key if isinstance(key, tuple) else (key,))]
    return items, any(isinstance(item, Tensor | np.ndarray) for item in items)


@checked
def getitem(x: Tensor, key: Any) -> Tensor:
    items, advanced = _items(key)
    if not advanced:
        return x[tuple(items)]
    view, flat_shape, axis, positions = _select(x, items)
    return op.take(reshape(view, flat_shape), positions, axis=axis)


def _source(x: Tensor, value: Any) -> Any:
    """What is assigned, as a number or a tensor. It may have leading axes of 1 to spare."""
    if isinstance(value, int | float | complex):
        return value
    if not isinstance(value, Tensor):
        value = asarray(value, dtype=x.dtype, device=x.device)
    while value.shape[:1] == (1,):
        value = value[0]
    return value


def _assign_masked(x: Tensor, mask: Any, value: Any) -> bool:
    """`x[mask] = one value` needs no positions, and so does not wait for the device."""
    if not isinstance(mask, Tensor) or mask.dtype != dtypes.bool_:
        return False
    if isinstance(value, Tensor) and value.shape:
        return False
    if (mask.shape, mask.device) != (x.shape[: mask.ndim], x.device):
        return False
    fill = op.copy(value, dtype=x.dtype, device=x.device)
    op.where(mask[(..., *[None] * (x.ndim - mask.ndim))], fill, x, out=x)
    return True


@checked
def setitem(x: Tensor, key: Any, value: Any) -> None:
    items, advanced = _items(key)
    value = _source(x, value)
    if not advanced:
        target = x[tuple(items)]
        op.copy(value, shape=target.shape, dtype=x.dtype, out=target)
        return
    if len(items) == 1 and _assign_masked(x, items[0], value):
        return
    view, flat_shape, axis, positions = _select(x, items)
    before, after = flat_shape[:axis], flat_shape[axis + 1 :]
    if isinstance(value, Tensor):
        value = broadcast_to(astype(value, x.dtype, copy=False), before + positions.shape + after)
        value = reshape(value, (*before, positions.size, *after))
    flat = reshape(view, flat_shape)
    column = reshape(positions, (positions.size,) + (1,) * len(after))[(None,) * axis]
    op.scatter(flat, column, value, axis=axis, out=flat)
    if flat.size and not flat._relation(view):  # the reshape was a copy
        op.copy(reshape(flat, view.shape), out=view)


hooks.getitem, hooks.setitem = getitem, setitem
