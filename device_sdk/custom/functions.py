"""Calls a custom op's own functions, `infer` and `reference`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes, status
from device_sdk._native import Layout
from device_sdk.abi import Arena, C, ffi
from device_sdk.custom import table
from device_sdk.custom.signature import KINDS, UNKNOWN
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DeviceError, PluginLoadError
from device_sdk.ops.definition import AttributeValue, Maybe

#: An output's dtype and shape, which may have UNKNOWN extents.
ResultType = tuple[DType, Shape]
Results = dict[str, ResultType]
Attributes = Mapping[str, AttributeValue]

_SINK_BYTES = 1024


class _Arena(Arena):
    """C data that lives for one call."""

    def tensor(self, layout: Layout | None, address: int = 0) -> Any:
        if layout is None:
            return ffi.NULL
        shape, strides = list(layout.shape), list(layout.strides)
        fields = {"rank": len(shape), "shape": shape, "strides": strides, "memory": address}
        dtype, alignment = dtypes.to_abi(layout.dtype), layout.dtype.itemsize
        return self.struct("dsdk_tensor", dtype=dtype, alignment=alignment, **fields)

    def host_tensor(self, x: HostArray | None) -> Any:
        return ffi.NULL if x is None else self.tensor(Layout(x.dtype, x.shape), x.ctypes.data)

    def call(
        self, op: table.Declared, inputs: list[Any], outputs: list[Any], attributes: Attributes
    ) -> Any:
        typed = [(name, KINDS[type(value)], value) for name, value in attributes.items()]
        call = self.call_of(inputs, outputs, typed)
        call.kernel_data = op.data
        return call

    def run(self, op: table.Declared, function: Any, where: str | None, *arguments: Any) -> None:
        plugin = op.plugin()
        if plugin is None or not table.address_in(plugin):  # its functions may be gone too
            raise DeviceError(f"the plugin of {op.name} has been shut down")
        text = self.array("char", _SINK_BYTES)
        result = function(*arguments, self.struct("dsdk_sink", capacity=_SINK_BYTES, text=text))
        if result != C.DSDK_OK:
            raise status.exception(result, ffi.string(text).decode(errors="replace"), where, 0, 0)


def _answer(name: str, given: ResultType, answer: Any) -> ResultType:
    """What `infer` left of one output. Only one with a `?` may change."""
    dtype = dtypes.BY_CODE.get((answer.dtype.code, answer.dtype.bits))
    if dtype is None or answer.rank > C.DSDK_MAX_RANK:
        raise PluginLoadError(f"infer gave {name} an invalid dtype, or the rank {answer.rank}")
    shape = tuple(answer.shape[0 : answer.rank])
    if min(shape, default=0) < 0:
        raise PluginLoadError(f"infer left {name} with the shape {shape}")
    if UNKNOWN not in given[1] and (dtype, shape) != given:
        raise PluginLoadError(f"infer changed {name}, which has no ?, to {dtype}{list(shape)}")
    return dtype, shape


def infer(
    op: table.Declared, inputs: Sequence[Layout | None], attributes: Attributes, outputs: Results
) -> Results:
    arena = _Arena()
    answers = [
        arena.struct("dsdk_result_type", dtype=dtypes.to_abi(dtype), rank=len(shape), shape=shape)
        for dtype, shape in outputs.values()
    ]
    call = arena.call(op, list(map(arena.tensor, inputs)), [], attributes)
    arena.run(op, op.infer, None, call, arena.array("dsdk_result_type *", answers), len(answers))
    pairs = zip(outputs.items(), answers, strict=True)
    return {name: _answer(name, given, answer[0]) for (name, given), answer in pairs}


def reference(
    op: table.Declared, inputs: Sequence[Maybe], attributes: Attributes, outputs: Sequence[Layout]
) -> list[HostArray]:
    """`inputs` are in double precision, and so are the results."""
    # Copies, so that a reference that writes to its inputs harms nothing.
    dense = [None if x is None else np.array(x, order="C") for x in inputs]
    results = [dtypes.widen(np.zeros(out.shape, out.dtype)) for out in outputs]
    if op.side_effects or any(x.size for x in results):
        arena = _Arena()
        tensors = (list(map(arena.host_tensor, side)) for side in (dense, results))
        call = arena.call(op, next(tensors), next(tensors), attributes)
        arena.run(op, op.reference, f"the reference of {op.name}", call)
    return results
