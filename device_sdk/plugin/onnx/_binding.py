"""Hands a launch's memory to a compiled model as NumPy arrays, with no copy where it is dense."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DeviceError
from device_sdk.ops.indexing import check_indices
from device_sdk.plugin._devices import Device
from device_sdk.plugin._graphs import Constant, Evaluate
from device_sdk.plugin._kernels import Launch, Operand, Tensor
from device_sdk.plugin.onnx._builder import Wire, needed_for, shaped
from device_sdk.plugin.onnx._export import Export, stored
from device_sdk.plugin.onnx._views import View

Arrays: TypeAlias = dict[str, HostArray]

_weights: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()


class Run(Protocol):
    """A compiled model. Both arguments have dense arrays, by the model's names."""

    def __call__(self, inputs: Arrays, outputs: Arrays, /) -> Sequence[Any] | None:
        """Fills the outputs and returns None, or returns new arrays in their order."""


class _Place(NamedTuple):
    """Where an array lies, in bytes from an operand's first element."""

    shape: Shape
    dtype: DType
    strides: Shape
    shift: int

    @classmethod
    def of(cls, view: View, dtype: DType) -> "_Place":
        size = dtype.itemsize
        return cls(view.shape, dtype, tuple(n * size for n in view.strides), view.offset * size)

    def array(self, device: Device[Any], at: Operand[Any] | Constant) -> HostArray:
        held = device.map(at.memory)
        return np.ndarray(self.shape, self.dtype, held, at.offset + self.shift, self.strides)


def _dense(x: HostArray) -> HostArray:
    return x if x.flags.c_contiguous else x.copy()


def weight(device: Device[Any], x: Tensor, constant: Constant) -> HostArray:
    """A constant's elements. If it has gaps or is reversed, all models share one dense copy."""
    array = _weights.get(constant.id)
    if array is None:
        place = _Place.of(stored(x, is_weight=True).view, x.dtype)
        array = _dense(place.array(device, constant))
        array.flags.writeable = False
        _weights[constant.id] = array
    return array


class Interface:
    """The model's inputs and outputs. After the graph's outputs come the indices that it made."""

    def __init__(self, export: Export) -> None:
        self.export = export
        self.computed = [check for check in export.checks if check.position is None]
        self.outputs: list[Wire] = []
        for x in (*export.outputs, *(check.indices for check in self.computed)):
            while x.node is None or x in self.outputs:
                x = shaped(export.o.Identity(x), x.shape)
            self.outputs.append(x)
        self.leaves = set(needed_for(self.outputs)[1])
        self.symbols = [pair for pair in export.symbols.values() if pair[0] in self.leaves]
        self.tensors = {
            position: x
            for position, x in enumerate(export.inputs)
            if x in self.leaves and x.array is None
        }
        self.inputs = [*self.tensors.values(), *(x for x, _ in self.symbols)]


class Binding:
    """The launch of one compiled model, at one value of each symbol."""

    def __init__(
        self, device: Device[Any], interface: Interface, run: Run, evaluate: Evaluate = int
    ) -> None:
        export, graph = interface.export, interface.export.graph
        self._device, self._run, self._weights = device, run, export.inputs  # which it keeps alive

        def place(x: Tensor, view: View) -> _Place:
            shape, strides = (tuple(map(evaluate, part)) for part in view[:2])
            return _Place.of(View(shape, strides, evaluate(view.offset)), x.dtype)

        def given(position: int) -> _Place:
            return place(graph.inputs[position], export.stored[position].view)

        self._inputs = [(x.name, i, given(i)) for i, x in interface.tensors.items()]
        self._symbols = {x.name: np.array([evaluate(n)], np.int64) for x, n in interface.symbols}
        self._given = [
            (check.position, given(check.position), evaluate(check.extent))
            for check in export.checks
            if check.position is not None
        ]
        self._outputs = [
            (place(x, View(x.shape, x.strides)), alias is not None)
            for x, alias in zip(graph.outputs, graph.aliases, strict=True)
        ]
        self._computed = [
            (tuple(map(evaluate, x.indices.shape)), x.indices.dtype, evaluate(x.extent))
            for x in interface.computed
        ]
        self._names = [f"output_{number}" for number in range(len(interface.outputs))]

    def __call__(self, launch: Launch[Any]) -> None:
        device, inputs = self._device, dict(self._symbols)
        for position, place, extent in self._given:
            check_indices(place.array(device, launch.inputs[position]), extent)
        for name, position, place in self._inputs:
            at = launch.inputs[position]
            if at.scalar is None:
                inputs[name] = _dense(place.array(device, at))
            else:
                inputs[name] = np.ndarray((), place.dtype, bytearray(at.scalar))

        targets, buffers = [], []
        for (place, aliased), at in zip(self._outputs, launch.outputs, strict=True):
            targets.append(target := place.array(device, at))
            direct = target.flags.c_contiguous and not aliased
            buffers.append(target if direct else np.empty(place.shape, place.dtype))
        buffers += [np.empty(shape, dtype) for shape, dtype, _ in self._computed]

        returned = self._run(inputs, dict(zip(self._names, buffers, strict=True)))
        if returned is not None:
            _copy_back(returned, buffers)
        for indices, (*_, extent) in zip(buffers[len(targets) :], self._computed, strict=True):
            check_indices(indices, extent)
        for target, buffer in zip(targets, buffers, strict=False):
            if target is not buffer:
                target[...] = buffer


def _copy_back(returned: Sequence[Any], buffers: Sequence[HostArray]) -> None:
    arrays = [np.asarray(x) for x in returned]
    found, wanted = ([f"{x.dtype}{list(x.shape)}" for x in each] for each in (arrays, buffers))
    if found != wanted:
        raise DeviceError(f"the model returned {', '.join(found)}, not {', '.join(wanted)}")
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[...] = array
