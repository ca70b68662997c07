"""A partition that is ready to run: the importer's graph, between ONNX Runtime's buffers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import onnx

from device_sdk.host import Device, DType, DTypeError, Shape, transfer
from framework_core.bridges.onnxruntime import tensors
from framework_core.bridges.onnxruntime.caches import Cache
from framework_core.bridges.onnxruntime.tensors import Buffer
from framework_core.core.tensor import Tensor
from framework_core.onnx import library, reader
from framework_core.onnx.loader import Loader
from framework_core.onnx.packed import PackedTensor
from framework_core.onnx.specs import open_axes, spec_of

#: Gives the buffer for the output at some position, with this dtype and shape.
#: A packed type's buffer is its bytes. The last argument, if any, holds the result and may be it.
Outputs: TypeAlias = Callable[[int, DType, Shape, Tensor | None], Buffer]


class Partition:
    """Several threads may run it at once.

    The inputs' declared shapes only say which axes are open. ONNX Runtime has checked the model's
    own inputs, and tolerates wrong declarations of its other values.
    """

    def __init__(self, device: Device, model: onnx.ModelProto, weights: reader.Source) -> None:
        proto, opsets, functions = model.graph, library.opsets_of(model), library.Library()
        functions.check_supported(proto.node, opsets)
        self.device, self.inputs = device, [spec_of(info, "input") for info in proto.input]
        self._outputs = [(x.name, spec_of(x, "output").dtype) for x in proto.output]
        self._graph = graph = Loader(functions, device, weights, True).model(proto, opsets)
        graph.names = dict(zip(graph.inputs, map(open_axes, self.inputs), strict=True))
        self._positions = {slot: position for position, slot in enumerate(graph.outputs)}
        self._cache = Cache.of(device, graph)

    def run(self, inputs: Sequence[Any], outputs: Outputs) -> None:
        """It waits for the results, so that a failure is raised by the run that caused it."""
        graph = self._graph
        given = dict(zip(graph.inputs, inputs, strict=True))
        results = None
        if self._cache and not any(type(x) is PackedTensor for x in inputs):
            results = self._cache.run(
                given, lambda x, dtype, shape: outputs(self._positions[x], dtype, shape, None)
            )
        if results is None:
            values = {slot: self._on_device(x) for slot, x in given.items()}
            results = dict(zip(graph.outputs, graph.run(values), strict=True))

        # An output may be bound to an input's memory, of which another result may be a view.
        borrowed = {x._block for x in map(_data, inputs) if isinstance(x, Tensor)}
        moves, given_away = [], set[int]()
        for position, slot in enumerate(graph.outputs):
            if (result := results.get(slot)) is None:
                continue
            name, dtype = self._outputs[position]
            if result.dtype != dtype:
                raise DTypeError(f"{name!r} is {result.dtype}, but the model declares {dtype}")
            spare = None
            if isinstance(data := _data(result), Tensor):
                data = transfer.to_device(data, self.device) if data._block in borrowed else data
                if _is_whole(data) and data._block not in given_away:
                    given_away.add((spare := data)._block)
            moves.append((outputs(position, dtype, result.shape, spare), data))
        # All that was done while the device worked. A run that fails writes to no output.
        for _, data in moves:
            if isinstance(data, Tensor):
                data._await()
        for target, data in moves:
            tensors.store(target, data)

    def _on_device(self, x: Any) -> Any:
        data = tensors.on_device(_data(x), self.device)
        return replace(x, data=data) if type(x) is PackedTensor else data


def _is_whole(x: Tensor) -> bool:
    """Whether it is a dense start of an allocation that may be written to."""
    return x._layout.contiguous and x.size > 0 and not (x._offset or x._constant or x._is_read_only)


def _data(x: Any) -> Any:
    return x.data if type(x) is PackedTensor else x
