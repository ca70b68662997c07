"""Prepares, compiles and launches a subgraph directly, on guarded memory.

What the plugin is given is overwritten as soon as each call returns, as the ABI allows.
"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.abi import C, ffi
from device_sdk.conformance.harness.driver import Answer, Arena, RawDevice
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import HostArray
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from device_sdk.runtime.guard_bytes import POISONS, Guarded
from device_sdk.verify.subgraph import MAX_ALIGNMENT, Input, Node, Read, Subgraph

Arrays = Sequence[HostArray]
Shared = Iterable[tuple[int, "Memory"]]
_constant_ids = itertools.count(1 << 40)


class Memory:
    """One operand in device memory that is poison wherever it has no element."""

    handle: int

    def __init__(
        self, device: RawDevice, spec: Input, values: HostArray | None = None, turn: int = 0
    ) -> None:
        poison = POISONS[turn % 3 == 2]
        self._guarded = guarded = Guarded.aligned(spec.layout, spec.alignment, poison, turn)
        if values is not None:
            guarded.values[...] = values
        self.device, self.layout, self.image = device, spec.layout, guarded.image
        self.offset, self.base = guarded.offset, 0  # within the image, and of the image
        self.constant_id = next(_constant_ids) if spec.constant else 0

    def uploaded(self) -> Self:
        """In an allocation of its own."""
        self.handle = self.device.allocate_with(self.image)
        return self

    def viewed_as(self, layout: Layout) -> Self:
        """Another constant in the same bytes, as a tied weight is."""
        view = copy.copy(self)
        view.layout, view.constant_id = layout, next(_constant_ids)
        return view

    @classmethod
    def together(cls, device: RawDevice, parts: Sequence[tuple[Input, HostArray]]) -> list[Self]:
        """Operands that share one allocation."""
        memories = [cls(device, spec, values) for spec, values in parts]
        largest, step = max([x.image.size for x in memories], default=0), 2 * MAX_ALIGNMENT
        size = math.ceil(largest / step) * step
        handle = device.allocate(size * len(parts)) if parts else 0
        for position, memory in enumerate(memories):
            memory.handle, memory.base = handle, position * size
            device.upload(handle, memory.image, memory.base)
        device.wait()
        return memories

    def inspect(self, name: str, *, writable: bool) -> HostArray:
        """The elements now. Nothing else may have changed."""
        now = self.device.read(self.handle, self.image.size, self.base)
        values, first = self._guarded.changes(now, writable=writable)
        if first is not None:
            where = f"{name}, at byte {first} from its first element"
            if writable:
                raise CaseFailed(f"it wrote outside the elements of {where}", "a stray write")
            raise CaseFailed(f"it changed {where}", "an input is overwritten")
        return values


class Operands:
    """The memory of one launch. `shared` has, by position, inputs that exist already."""

    def __init__(
        self, device: RawDevice, graph: Subgraph, arrays: Arrays, turn: int = 0, shared: Shared = ()
    ) -> None:
        self.graph, self.arrays, known = graph, arrays, dict(shared)
        self.inputs = [
            None if x.scalar else known.get(i) or Memory(device, x, values, turn).uploaded()
            for i, (x, values) in enumerate(zip(graph.inputs, arrays, strict=True))
        ]
        self.outputs = [
            (None if x.alias is None else self.inputs[x.alias])
            or Memory(device, Input(graph.layouts[x.value], x.alignment), None, turn).uploaded()
            for x in graph.outputs
        ]

    @property
    def constants(self) -> dict[int, Memory]:
        return {i: memory for i, memory in enumerate(self.inputs) if memory and memory.constant_id}

    def results(self) -> list[HostArray]:
        """The outputs' values, once the work is done."""
        for value, memory in enumerate(self.inputs):
            if memory and memory not in self.outputs:
                memory.inspect(f"the input %{value}", writable=False)
        pairs = zip(self.graph.outputs, self.outputs, strict=True)
        return [memory.inspect(f"the output %{x.value}", writable=True) for x, memory in pairs]


class Records(Arena):
    """A subgraph as the header's structs."""

    def __init__(self, device: RawDevice, graph: Subgraph) -> None:
        super().__init__(device.driver.growth)
        self.graph, self._largest_alignment = graph, device.largest_alignment
        self._specs = dict(enumerate(graph.inputs))
        for x in graph.outputs:
            self._specs[x.value] = Input(graph.layouts[x.value], x.alignment)

    def tensor(self, read: Read | None, memory: Memory | None = None) -> Any:
        if read is None:
            return ffi.NULL
        layout, spec = read.layout, self._specs.get(read.value, Input(read.layout))
        tensor = self.struct("dsdk_tensor", rank=len(layout.shape), offset=read.offset % 2**64)
        tensor.flags = C.DSDK_TENSOR_SCALAR * spec.scalar | C.DSDK_TENSOR_CONSTANT * spec.constant
        tensor.dtype = dtypes.to_abi(layout.dtype)
        bits = spec.alignment | abs(read.offset) | self._largest_alignment
        tensor.alignment = max(bits & -bits, layout.dtype.itemsize)
        tensor.shape = self.array("int64_t", layout.shape)
        tensor.strides = self.array("int64_t", layout.strides)
        if memory:
            tensor.memory, tensor.offset = memory.handle, memory.base + memory.offset
        return tensor

    def _call(self, inputs: list[Any], outputs: list[Any], node: Node) -> Any:
        kinds = node.op.attributes.items()
        return self.call_of(inputs, outputs, [(x, kind, node.attributes[x]) for x, kind in kinds])

    def _whole(self, value: int, memory: Memory | None = None) -> Any:
        return self.tensor(Read(value, self.graph.layouts[value]), memory)

    def node(self, position: int, *, linked: bool) -> Any:
        node, results = self.graph.nodes[position], self.graph.results[position]
        record = self.struct("dsdk_node", op=node.op.qualified_name.encode())
        record.op_version = node.op.version
        inputs = [self.tensor(x) for x in node.inputs]
        record.call = self._call(inputs, [self._whole(value) for value in results], node)
        if linked:
            values = [x.value if x else C.DSDK_NO_VALUE for x in node.inputs]
            record.inputs = self.array("uint32_t", values)
            record.outputs = self.array("uint32_t", list(results))
        return record

    def call(self, operands: Operands | None = None, known: dict[int, Memory] | None = None) -> Any:
        """With `operands` as a launch has it, else with only the `known` inputs' memory."""
        graph = self.graph
        memories = dict(enumerate(operands.inputs)) if operands else known or {}
        inputs = [self._whole(value, memories.get(value)) for value in range(len(graph.inputs))]
        for spec, tensor, values in zip(
            graph.inputs, inputs, operands.arrays if operands else (), strict=False
        ):
            if spec.scalar:
                tensor.scalar = self.array("char", values.flat[:1].tobytes())
        outputs = [
            self._whole(x.value, operands.outputs[i] if operands else None)
            for i, x in enumerate(graph.outputs)
        ]
        if graph.compiled:
            return self.call_of(inputs, outputs)
        (node,) = graph.nodes
        return self._call([inputs[x.value] if x else ffi.NULL for x in node.inputs], outputs, node)

    def whole_graph(self, constants: dict[int, Memory]) -> Any:
        graph = self.graph
        ids = [constants[i].constant_id if i in constants else 0 for i in range(len(graph.inputs))]
        return self.struct(
            "dsdk_graph",
            call=self.call(known=constants),
            nodes=[self.node(position, linked=True) for position in range(len(graph.nodes))],
            node_count=len(graph.nodes),
            value_count=len(graph.layouts),
            outputs=[x.value for x in graph.outputs],
            aliases=[C.DSDK_NO_VALUE if x.alias is None else x.alias for x in graph.outputs],
            constant_ids=ids,
        )


def accepted(answer: Answer, what: str) -> None:
    if answer.status == C.DSDK_UNSUPPORTED:
        raise CaseUnsupported(answer.text or f"{what} declined without a reason")
    if answer.status != C.DSDK_OK:
        raise CaseFailed(f"{what} returned {answer}", "a call failed")


class Executable:
    """What a kernel has prepared or the compiler has built. Closing the device releases it."""

    def __init__(self, device: RawDevice, graph: Subgraph, table: Any, prepared: Any) -> None:
        self.device, self.graph, self._table = device, graph, table
        self.handle, self._workspace_bytes = prepared.executable, prepared.workspace_bytes
        device.executables.append(self.release)

    def workspace(self) -> Memory | None:
        if not self._workspace_bytes:
            return None
        layout = Layout(np.dtype(np.uint8), (self._workspace_bytes,))
        return Memory(self.device, Input(layout, self.device.info.alignment)).uploaded()

    def launch(self, operands: Operands, workspace: Memory | None, stream: Any = None) -> None:
        self.attempt(operands, workspace, stream, 0).require("launch")

    def attempt(
        self, operands: Operands, workspace: Memory | None, stream: Any, correlation_id: int
    ) -> Answer:
        with self._call(operands, workspace, stream) as call:
            return self.device.attempt(
                "launch", call, table=self._table, correlation_id=correlation_id
            )

    @contextlib.contextmanager
    def launcher(
        self, operands: Operands, workspace: Memory | None
    ) -> Iterator[Callable[[], object]]:
        """What repeats one launch at little cost."""
        with self._call(operands, workspace, None) as call:
            yield functools.partial(self.device.direct("launch", self._table), call)

    @contextlib.contextmanager
    def _call(self, operands: Operands, workspace: Memory | None, stream: Any) -> Iterator[Any]:
        device = self.device
        with Records(device, self.graph) as records:
            call = records.call(operands)
            call.stream, call.executable = stream or device.stream, self.handle
            if not self.graph.compiled:
                call.kernel_data = self._table.data
            if workspace:
                call.workspace, call.workspace_offset = workspace.handle, workspace.offset
            yield call

    def run(self, operands: Operands) -> list[HostArray]:
        workspace = self.workspace()
        self.launch(operands, workspace)
        self.device.wait()
        if workspace:
            workspace.inspect("the workspace", writable=True)
        return operands.results()

    def release(self) -> None:
        """Its work must have finished."""
        self.device.executables.remove(self.release)
        if self.handle and self._table.release:
            self.device.invoke("release", self.handle, table=self._table)


class Compilation:
    """The host's side of one compilation, which answers DSDK_CANCELLED from a given report on."""

    def __init__(self, cancel_at: int | None = None) -> None:
        self.fractions: list[float] = []
        self.binary: bytes | None = None
        self._cancel_at = cancel_at

    @property
    def was_cancelled(self) -> bool:
        return self._cancel_at is not None and len(self.fractions) > self._cancel_at

    def _progress(self, context: Any, fraction: float) -> int:
        self.fractions.append(fraction)
        return int(C.DSDK_CANCELLED if self.was_cancelled else C.DSDK_OK)

    def _store(self, context: Any, binary: Any, size: int) -> None:
        self.binary = ffi.buffer(binary, size)[:]

    def record(self, arena: Arena) -> Any:
        return arena.struct("dsdk_compilation", progress=self._progress, store=self._store)


class Compiler:
    """A device's side of the graph extension. What it declines raises CaseUnsupported."""

    def __init__(self, device: RawDevice) -> None:
        self.device = device
        self.table = device.driver.extension("GRAPH")
        if not self.table:
            raise CaseUnsupported("the plugin has no graph compiler")

    def claim(self, graph: Subgraph, position: int) -> int:
        """The node's group."""
        device, group = self.device, ffi.new("uint64_t *")
        with Records(device, graph) as records:
            node = records.node(position, linked=False)
            answer = device.attempt("claim", node, group, table=self.table)
        accepted(answer, f"claim of {graph.nodes[position]}")
        return int(group[0])

    def attempt(
        self,
        graph: Subgraph,
        constants: dict[int, Memory],
        source: Compilation | bytes,
        describe: Callable[[Records, dict[int, Memory]], Any] = Records.whole_graph,
    ) -> tuple[Answer, Executable | None]:
        """Compiles the graph, or loads its binary. `describe` makes its dsdk_graph."""
        device = self.device
        with Records(device, graph) as records:
            if isinstance(source, bytes):
                slot, given = "load", [records.array("char", source), len(source)]
            else:
                slot, given = "compile", [source.record(records)]
            prepared = records.struct("dsdk_prepared")
            whole = describe(records, constants)
            answer = device.attempt(slot, whole, *given, prepared, table=self.table)
            built = answer.status == C.DSDK_OK
            return answer, Executable(device, graph, self.table, prepared) if built else None

    def build(self, operands: Operands, source: Compilation | bytes | None = None) -> Executable:
        source = Compilation() if source is None else source
        return self.require(operands.graph, operands.constants, source)

    def require(
        self, graph: Subgraph, constants: dict[int, Memory], source: Compilation | bytes, *how: Any
    ) -> Executable:
        answer, executable = self.attempt(graph, constants, source, *how)
        accepted(answer, "load" if isinstance(source, bytes) else "compile")
        assert executable
        return executable


def prepare(
    device: RawDevice, kernel: Any, graph: Subgraph, arrays: Arrays
) -> tuple[Executable, Operands]:
    """One call, by `kernel` or by the compiler if that is None, and its operands on the device."""
    if kernel is None:
        compiler = Compiler(device)
        compiler.claim(graph, 0)
        return compiler.build(operands := Operands(device, graph, arrays)), operands
    with Records(device, graph) as records:
        call, prepared = records.call(), records.struct("dsdk_prepared")
        call.kernel_data = kernel.data
        answer = device.attempt("prepare", call, prepared, table=kernel)
        accepted(answer, f"prepare of {graph.nodes[0]}")
        return Executable(device, graph, kernel, prepared), Operands(device, graph, arrays)


def simple_calls(
    device: RawDevice, entropy: Sequence[int], kernels: int | None, graphs: int | None
) -> Iterator[tuple[Executable, Operands]]:
    """Small dense float32 calls that the plugin takes: by its kernels, then as one-op graphs.

    There are at most `kernels` of the first kind, and `graphs` of the second. None is no limit.
    """

    def taken(ways: Iterable[tuple[str, Any, int]]) -> Iterator[tuple[Executable, Operands]]:
        for name, kernel, version in ways:
            op = CATALOGUE.get(name.removeprefix("dsdk."))
            if op and op.version == version and dtypes.float32 in op.dtypes:
                sample = op.sample(Draw(entropy, "small", "plain"), dtypes.float32)
                signature, arrays = op.lower(*sample)
                graph = Subgraph.of_call(op, signature, compiled=kernel is None)
                with contextlib.suppress(CaseUnsupported):
                    yield prepare(device, kernel, graph, [x for x in arrays if x is not None])

    by_kernel = ((name, kernel, kernel.op_version) for name, kernel in device.driver.kernels())
    yield from itertools.islice(taken(by_kernel), kernels)
    if device.driver.extension("GRAPH"):
        by_compiler = ((op.qualified_name, None, op.version) for op in CATALOGUE.values())
        yield from itertools.islice(taken(by_compiler), graphs)
