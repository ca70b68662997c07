"""A simulated graph device, which computes with NumPy and holds the host to the ABI's promises."""

import functools
from dataclasses import replace

import numpy as np

from device_sdk import UnsupportedError, dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.ops import CATALOGUE
from device_sdk.plugin import (
    Accepts,
    Compiler,
    Device,
    DeviceInfo,
    DeviceType,
    Executable,
    Kernel,
    Plugin,
    SymbolicExecutable,
)
from device_sdk.runtime.plugin import Plugin as HostPlugin

ANYTHING = Accepts.STRIDES | Accepts.NEGATIVE_STRIDES | Accepts.OFFSETS | Accepts.SCALARS
ANYTHING |= Accepts.ALIASING | Accepts.EMPTY


class Memory(Device):
    def allocate(self, size):
        return np.full(size, 0xFF, np.uint8)

    def upload(self, dst, offset, src, on):
        dst[offset : offset + len(src)] = np.frombuffer(src, np.uint8)

    def download(self, dst, src, offset, on):
        dst[:] = src[offset : offset + len(dst)].tobytes()


def layout_of(tensor):
    return Layout(tensor.dtype, tensor.shape, tensor.strides)


def elements(tensor, operand):
    if tensor.is_scalar:
        return np.broadcast_to(np.frombuffer(operand.scalar, tensor.dtype)[0], tensor.shape)
    return views.host_view(operand.memory, layout_of(tensor), operand.offset)


def compute(call, inputs):
    results = CATALOGUE[call.op.removeprefix("dsdk.")].compute(inputs, call.attributes)
    return [dtypes.convert(x, out.dtype) for x, out in zip(results, call.outputs, strict=True)]


def prepare(device, call, instead=None):
    def launch(on):
        inputs = [t and elements(t, x) for t, x in zip(call.inputs, on.inputs, strict=True)]
        results = (instead or compute)(call, inputs)
        for tensor, x, values in zip(call.outputs, on.outputs, results, strict=True):
            elements(tensor, x)[...] = values

    return Executable(launch)


class Interpreter(Compiler):
    """`group(call)` gives a node's group, or None to decline it."""

    accepts = ANYTHING
    instead = None  # of `compute`

    def __init__(self, group=lambda call: 0, **declared):
        vars(self).update(declared)
        self.group = group
        self.graphs = []
        self.launches = 0

    def claim(self, device, call):
        group = self.group(call)
        if group is None:
            raise UnsupportedError("not this one")
        return group

    def compile(self, device, graph, compilation):
        self.check(graph)
        self.graphs.append(graph)
        return Executable(functools.partial(self.launch, graph))

    def check(self, graph):
        assert len({self.group(node.call) for node in graph.nodes}) == 1
        assert len(graph.nodes) <= (self.max_nodes or len(graph.nodes))
        if self.max_operands and len(graph.nodes) > 1:
            assert len(graph.inputs) + len(graph.outputs) <= self.max_operands
        assert len(set(graph.results)) == len(graph.results) > 0
        assert Accepts.ALIASING in self.accepts or set(graph.aliases) == {None}
        for node in graph.nodes:
            for tensor, value, offset in zip(
                node.call.inputs, node.inputs, node.offsets, strict=True
            ):
                assert value is None or value < node.outputs[0]
                may_view = self.views or (self.inner_copies and node.call.op == "dsdk.copy")
                if tensor and (value < len(graph.inputs) or not may_view):
                    assert (layout_of(tensor), offset) == (layout_of(graph.values[value]), 0)
            if node.call.op != "dsdk.copy" and Accepts.STRIDES not in self.accepts:
                tensors = [t for t in node.call.outputs + node.call.inputs if t and not t.is_scalar]
                assert all(layout_of(t).contiguous for t in tensors)

    def launch(self, graph, on):
        """Writes each output as early as it may, which shows any overlap that was not declared."""
        self.launches += 1
        values = [elements(t, x) for t, x in zip(graph.inputs, on.inputs, strict=True)]
        targets = [elements(t, x) for t, x in zip(graph.outputs, on.outputs, strict=True)]
        for target, alias in zip(targets, graph.aliases, strict=True):
            if alias is not None:
                assert np.shares_memory(target, values[alias])
                values[alias] = values[alias].copy()
        for node in graph.nodes:
            reads = zip(node.call.inputs, node.inputs, node.offsets, strict=True)
            inputs = [t and self.read(graph, values, t, n, offset) for t, n, offset in reads]
            for number, result in zip(
                node.outputs, (self.instead or compute)(node.call, inputs), strict=True
            ):
                values.append(result.copy())
                if number in graph.results:
                    targets[graph.results.index(number)][...] = result

    @staticmethod
    def read(graph, values, tensor, number, offset):
        if (layout_of(tensor), offset) == (layout_of(graph.values[number]), 0):
            return values[number]
        assert layout_of(graph.values[number]).contiguous
        return views.host_view(values[number], layout_of(tensor), offset)


def specialized(graph, evaluate):
    """The static graph that a symbolic one is where `evaluate` gives each integer."""

    def value(x):
        return (
            tuple(map(evaluate, x))
            if type(x) is tuple
            else evaluate(x)
            if isinstance(x, int)
            else x
        )

    def tensors(listed):
        return tuple(
            x and replace(x, shape=value(x.shape), strides=value(x.strides)) for x in listed
        )

    def node(old):
        attributes = {name: value(x) for name, x in old.call.attributes.items()}
        inputs, outputs = tensors(old.call.inputs), tensors(old.call.outputs)
        call = replace(old.call, inputs=inputs, outputs=outputs, attributes=attributes)
        return replace(old, call=call, offsets=value(old.offsets))

    inputs, outputs = tensors(graph.inputs), tensors(graph.outputs)
    return replace(
        graph, nodes=(*map(node, graph.nodes),), inputs=inputs, outputs=outputs, symbols=()
    )


class SymbolicInterpreter(Interpreter):
    symbolic = True

    def __init__(self, *given, **declared):
        super().__init__(*given, **declared)
        self.symbolic_graphs, self.released = [], []

    def compile(self, device, graph, compilation):
        if not graph.symbols:
            return super().compile(device, graph, compilation)
        self.symbolic_graphs.append(graph)

        def specialize(evaluate):
            executable = Interpreter.compile(self, device, specialized(graph, evaluate), None)
            return replace(executable, release=lambda: self.released.append("specialised"))

        return SymbolicExecutable(specialize, release=lambda: self.released.append("compiled"))


def create(compiler=None, *, kernels=(), version="1", **members):
    """An open device. `kernels` has kernels, and the names of ops that are to get one."""
    fields = {
        "name": "interpreter",
        "version": version,
        "device_class": Memory,
        "compiler": compiler,
        "kernels": [
            Kernel(f"dsdk.{x}", prepare, accepts=ANYTHING) if isinstance(x, str) else x
            for x in kernels
        ],
        "discover": lambda self, config: [DeviceInfo("NumPy", type=DeviceType.SIMULATED)],
    }
    kind = type("InterpreterPlugin", (Plugin,), fields | members)
    return HostPlugin(kind().__dsdk_table__()).create({}).device()
