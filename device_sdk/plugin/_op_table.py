"""Serves `Op` and `Pattern` objects as a dsdk_op_table."""

import functools
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.abi import C, ffi
from device_sdk.dtypes import HostArray
from device_sdk.ops.definition import as_tuple
from device_sdk.plugin._callbacks import Arena
from device_sdk.plugin._calls import read_call, read_dtype
from device_sdk.plugin._kernels import Tensor
from device_sdk.plugin._objects import OK, listed
from device_sdk.plugin._ops import Op, Pattern, ResultType


def table(declared_ops: object, declared_patterns: object, arena: Arena) -> Any:
    ops = [_entry(op, arena) for op in listed(declared_ops, Op, "ops")]
    patterns = [
        arena.struct("dsdk_pattern", match=x.match, replacement=x.replacement)
        for x in listed(declared_patterns, Pattern, "patterns")
    ]
    if not ops and not patterns:
        return None
    counts = {"op_count": len(ops), "pattern_count": len(patterns)}
    return arena.struct("dsdk_op_table", ops=ops, patterns=patterns, **counts)


def _entry(op: Op, arena: Arena) -> Any:
    names = ("name", "version", "doc", "signature", "dtypes", "decomposition", "ulps")
    fields = {name: getattr(op, name) for name in names}
    if op.decomposition is None:
        del fields["decomposition"]
    for slot in (infer, reference):
        if function := getattr(op, slot.__name__):
            fields[slot.__name__] = functools.partial(slot, op, function)
    return arena.struct("dsdk_op", flags=C.DSDK_OP_SIDE_EFFECTS * op.side_effects, **fields)


def infer(op: Op, function: Any, call: Any, outputs: Any, count: int, sink: Any) -> int:
    targets = [outputs[i] for i in range(count)]
    given = tuple(ResultType(read_dtype(x.dtype), tuple(x.shape[0 : x.rank])) for x in targets)
    described = read_call(call, op.name, op.version, outputs=False)
    results = listed(function(described, given), ResultType, "the result of infer")
    if len(results) != len(targets):
        raise ValueError(f"infer returned {len(results)} types for {len(targets)} outputs")
    for target, result in zip(targets, results, strict=True):
        if len(result.shape) > C.DSDK_MAX_RANK:
            raise ValueError(f"infer returned rank {len(result.shape)}, above {C.DSDK_MAX_RANK}")
        target.dtype = dtypes.to_abi(dtypes.as_dtype(result.dtype))
        target.rank, target.shape = len(result.shape), list(result.shape)
    return OK


def _array(tensor: Tensor, raw: Any) -> HostArray:
    if tensor.size == 0:
        return np.empty(tensor.shape, tensor.dtype)
    data = ffi.buffer(
        ffi.cast("char *", raw.memory + raw.offset), tensor.size * tensor.dtype.itemsize
    )
    return np.ndarray(tensor.shape, tensor.dtype, data)


def reference(op: Op, function: Any, call: Any, sink: Any) -> int:
    described = read_call(call, op.name, op.version)
    # Copies, since the vendor's function or a traceback may keep them beyond this call.
    inputs = [x and _array(x, call.inputs[i]).copy() for i, x in enumerate(described.inputs)]
    returned = function(*inputs, **described.attributes)
    results = as_tuple(returned)
    if returned is None or len(results) != len(described.outputs):
        raise TypeError(f"reference must return {len(described.outputs)} arrays, not {returned!r}")
    for position, (tensor, result) in enumerate(zip(described.outputs, results, strict=True)):
        if np.shape(result) != tensor.shape:
            raise ValueError(
                f"reference returned shape {np.shape(result)} for output {position}, "
                f"which has shape {tensor.shape}"
            )
        _array(tensor, call.outputs[position])[...] = result
    return OK
