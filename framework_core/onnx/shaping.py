"""The ONNX operators that create, select and rearrange."""

import itertools
import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk import InvalidArgumentError, UnsupportedError
from device_sdk.layout import broadcast_shapes, normalise_axis
from framework_core.onnx.call import HOST_LIMIT, Call, Operator, Value, namespace
from framework_core.tensor import Tensor


def constant(attributes: dict[str, Any]) -> Any:
    """The value of a Constant node."""
    if "value" in attributes:
        return attributes["value"]
    for name, dtype in (("value_float", np.float32), ("value_int", np.int64)):
        for key in attributes.keys() & {name, f"{name}s"}:
            return np.array(attributes[key], dtype)
    raise UnsupportedError(
        f"a Constant with {', '.join(attributes) or 'no value'} is not supported"
    )


def _required(values: tuple[int, ...] | None) -> tuple[int, ...]:
    if values is None:
        raise InvalidArgumentError("an input or an attribute is missing")
    return values


def _shape(call: Call, x: Value) -> Any:
    return np.array(x.shape[call.get("start") : call.get("end")], np.int64)


def _reshape(call: Call, x: Value, shape: Value) -> Any:
    extents = _required(call.ints(shape))
    if not call.get("allowzero"):
        extents = tuple(n or x.shape[axis] for axis, n in enumerate(extents))
    return namespace(x).reshape(x, extents)


def _flatten(call: Call, x: Value) -> Any:
    axis = call.get("axis", 1)
    return namespace(x).reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _transpose(call: Call, x: Value) -> Any:
    return namespace(x).permute_dims(x, call.get("perm") or tuple(range(x.ndim))[::-1])


def _squeeze(call: Call, x: Value, axes: Value | None = None) -> Any:
    listed = call.ints(axes, "axes") or tuple(a for a, n in enumerate(x.shape) if n == 1)
    return namespace(x).squeeze(x, listed)


def _unsqueeze(call: Call, x: Value, axes: Value | None = None) -> Any:
    return namespace(x).expand_dims(x, _required(call.ints(axes, "axes")))


def _expand(call: Call, x: Value, shape: Value) -> Any:
    extents = broadcast_shapes(x.shape, _required(call.ints(shape)))
    x = call.tensor(x) if math.prod(extents) > HOST_LIMIT else x
    return namespace(x).broadcast_to(x, extents)


def _constant_of_shape(call: Call, shape: Value) -> Any:
    value = call.get("value", np.zeros(1, np.float32))
    extents = _required(call.ints(shape))
    if math.prod(extents) <= HOST_LIMIT:
        return np.full(extents, value.reshape(()))
    return fc.full(extents, value.item(), dtype=value.dtype, device=call.device)


def _range(call: Call, start: Value, limit: Value, delta: Value) -> Any:
    bounds = (x.item() for x in (start, limit, delta))
    return fc.arange(*bounds, dtype=start.dtype, device=call.device)


def _concat(call: Call, *inputs: Value) -> Any:
    if any(isinstance(x, Tensor) for x in inputs):
        return fc.concat([call.tensor(x) for x in inputs], axis=call.get("axis"))
    return np.concatenate(inputs, axis=call.get("axis"))


def _along(x: Value, axis: int, key: int | slice) -> Any:
    return x[(*[slice(None)] * normalise_axis(axis, x.ndim), key, ...)]


def _gather(call: Call, x: Value, indices: Value) -> Any:
    axis = call.get("axis", 0)
    if isinstance(indices, np.ndarray) and indices.ndim == 0:
        return _along(x, axis, int(indices))
    return call.op("take", x, indices, axis=axis)


def _slice(call: Call, x: Value, *inputs: Value | None) -> Any:
    given = (*inputs, None, None, None, None)
    starts, ends = _required(call.ints(given[0], "starts")), _required(call.ints(given[1], "ends"))
    axes = call.ints(given[2], "axes") or range(len(starts))
    steps = call.ints(given[3]) or (1,) * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Unlike Python, ONNX clamps a start that lies before the axis when it steps backwards.
        x = _along(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _split(call: Call, x: Value, split: Value | None = None) -> Any:
    axis = call.get("axis", 0)
    even = -(-x.shape[axis] // call.output_count)
    sizes = call.ints(split, "split") or (even,) * call.output_count
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(_along(x, axis, slice(*pair)) for pair in edges)


OPERATORS: dict[str, Operator] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda call, x: x,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call, x: np.array(x.size, np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
