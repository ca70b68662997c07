"""The graph compiler of a vendor whose toolchain takes ONNX."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.errors import PluginLoadError, UnsupportedError
from device_sdk.plugin._devices import Device
from device_sdk.plugin._graphs import Compilation, Compiler, Graph, SymbolicExecutable
from device_sdk.plugin._kernels import Accepts, Call, Executable, Kernel
from device_sdk.plugin._plugins import Plugin
from device_sdk.plugin.onnx import _binding
from device_sdk.plugin.onnx._binding import Binding, Interface, Run
from device_sdk.plugin.onnx._builder import Dialect, is_weight, needed_for
from device_sdk.plugin.onnx._export import Export, alone
from device_sdk.plugin.onnx._memory import ANY_LAYOUT, COPY, HostMemoryDevice
from device_sdk.plugin.onnx._model import Model, to_proto
from device_sdk.plugin.onnx._rules import RULES
from device_sdk.plugin.onnx._rules.rule import COMMON, SINGLE, UNCHANGED, Rule

_OPSETS = range(18, 23)
#: What views, writes into a part of a tensor and extents turn into. Every compiler must take these.
_STRUCTURAL = {
    *("Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Transpose"),
    *("Add", "Cast", "Mul", "Range", "Shape", "Squeeze", "Unsqueeze"),
}


class _Quiet:
    """Stands for the compilation while a binary is loaded."""

    def progress(self, fraction: float) -> None: ...

    def store(self, binary: bytes) -> None: ...


class OnnxCompiler(Compiler):
    """Exports each partition, and binds its buffers. A subclass implements `build`.

    The model has only dense tensors, whatever their layout in the device's memory.
    """

    accepts = ANY_LAYOUT | Accepts.ALIASING | Accepts.BAD_INDICES
    inner_copies = True
    symbolic = True

    opset: int = 20  # from 18 to 22
    dtypes: Collection[Any] = dtypes.REAL  # that a model may have
    operators: Collection[str] | None = None  # the ONNX operators that it may have; None for all
    max_rank: int = 0  # of an operand; 0 for no limit
    qdq: bool = False  # whether 8-bit layers are float ones between DequantizeLinear and Quantize
    keeps_nan: bool = True  # whether to spell out what ONNX leaves open about NaN
    widens_float16: bool = False  # whether all its arithmetic is written in float32
    #: By op, `rule(o, *operands, **attributes)` in place of the SDK's spelling, or for a custom op.
    rules: Mapping[str, Callable[..., Any]] = {}

    @abstractmethod
    def build(self, device: Any, model: Model) -> Run:
        """Compiles a model, and returns `run(inputs, outputs)`. Both are dicts of dense arrays.

        `run` fills the outputs and returns None, or returns new arrays in the outputs' order.
        After `UnsupportedError` the host tries smaller models.
        """

    def restore(self, device: Any, model: Model, binary: bytes) -> Run:
        """In place of `build`, from what that gave `model.compilation.store` for an equal model."""
        raise UnsupportedError("the compiler cannot load a binary")

    def check(self, device: Any, call: Call) -> None:
        """Raise `UnsupportedError` to decline a call. The host then tries its decomposition."""

    def _loads(self) -> bool:
        return type(self).restore is not OnnxCompiler.restore

    @functools.cached_property
    def _rules(self) -> dict[str, Rule]:
        own = Rule(lambda: None, UNCHANGED)
        rules = RULES | {op: RULES.get(op, own)._replace(emit=f) for op, f in self.rules.items()}
        widened = (
            op for op, rule in rules.items() if self.widens_float16 and rule.widens is COMMON
        )
        return rules | {op: rules[op]._replace(widens=SINGLE) for op in widened}

    def _export(self, graph: Graph, weights: Mapping[int, Any]) -> Interface:
        if self.opset not in _OPSETS:
            raise PluginLoadError(f"opset must be from 18 to 22, not {self.opset}")
        dialect = Dialect(self.opset, self.qdq, self.keeps_nan)
        return Interface(Export(graph, self._rules, dialect, weights))

    def _check_dtypes(self, used: set[Any]) -> None:
        if lacking := sorted(map(str, used.difference(map(np.dtype, self.dtypes)))):
            raise UnsupportedError(f"the compiler does not take {lacking[0]}")

    def claim(self, device: Any, call: Call) -> int:
        if call.op not in self._rules or (call.op_version != 1 and call.op not in self.rules):
            raise UnsupportedError("ONNX has no operator for it")
        given = {x.dtype for x in (*call.inputs, *call.outputs) if x}
        moves = call.op in ("dsdk.copy", "dsdk.take", "dsdk.gather", "dsdk.scatter")
        if not (moves or call.op in self.rules or given.isdisjoint(dtypes.COMPLEX)):
            raise UnsupportedError("ONNX has no arithmetic on complex numbers")
        if any(0 < self.max_rank < len(x.shape) for x in (*call.inputs, *call.outputs) if x):
            raise UnsupportedError(f"the compiler takes at most {self.max_rank} axes")
        self._check_dtypes(given)  # so that a rule meets no other
        self.check(device, call)
        nodes = needed_for(self._export(alone(call), {}).outputs)[0]
        # Shapes are int64 in any model.
        self._check_dtypes({x.dtype for node in nodes for x in node.outputs} - {dtypes.int64})
        if self.operators is not None:
            for node in nodes:
                if node.operator not in self.operators and node.operator not in _STRUCTURAL:
                    raise UnsupportedError(f"the compiler does not take {node.operator}")
        return 0

    def _executable(
        self, device: Any, graph: Graph, compilation: Compilation, make: Callable[[Model], Run]
    ) -> Executable | SymbolicExecutable:
        fixed = {i: constant for i, constant in enumerate(graph.constants) if constant}
        arrays = {i: _binding.weight(device, graph.inputs[i], x) for i, x in fixed.items()}
        interface = self._export(graph, arrays)
        wires = interface.export.inputs
        held = {
            wires[i].name: i for i in fixed if wires[i] in interface.leaves and is_weight(wires[i])
        }
        model = Model(
            to_proto(interface.inputs, interface.outputs, self.opset),
            {name: arrays[i] for name, i in held.items()},
            {name: fixed[i].id for name, i in held.items()},
            compilation,
        )
        run = make(model)
        if not callable(run):
            raise TypeError(f"build and restore must return a function, not {run!r}")
        if graph.symbols:
            return SymbolicExecutable(lambda at: Executable(Binding(device, interface, run, at)))
        return Executable(Binding(device, interface, run))

    def compile(
        self, device: Any, graph: Graph, compilation: Compilation
    ) -> Executable | SymbolicExecutable:
        compilation.progress(0.0)
        executable = self._executable(device, graph, compilation, lambda x: self.build(device, x))
        compilation.progress(1.0)
        return executable

    def load(self, device: Any, graph: Graph, binary: bytes) -> Executable | SymbolicExecutable:
        return self._executable(device, graph, _Quiet(), lambda x: self.restore(device, x, binary))


class OnnxPlugin(Plugin):
    """A plugin whose tensors lie in host memory, and whose `compiler` is an `OnnxCompiler`."""

    device_class: type[Device[Any]] = HostMemoryDevice
    kernels: Sequence[Kernel] = (COPY,)
