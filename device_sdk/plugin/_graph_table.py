"""Serves a `Compiler` as a dsdk_graph_table."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from device_sdk.abi import C, ffi
from device_sdk.errors import CancelledError, PluginLoadError
from device_sdk.plugin import _executables
from device_sdk.plugin._callbacks import Arena, text_of
from device_sdk.plugin._calls import read_call, read_ints, read_tensor
from device_sdk.plugin._graphs import Compiler, Constant, Graph, Node, SymbolicExecutable
from device_sdk.plugin._kernels import Executable
from device_sdk.plugin._objects import OK, accepted, allocations, devices
from device_sdk.plugin._symbolic_table import Extents


class _Compilation:
    """Goes quiet when it ends, since a vendor's thread may still hold it."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._lock = threading.Lock()
        self.cancelled = False
        self._binary = b""

    def progress(self, fraction: float) -> None:
        with self._lock:
            if self._table and self._table.progress(self._table.context, fraction) != OK:
                self.cancelled = True
        if self.cancelled:
            raise CancelledError("the compilation was cancelled")

    def store(self, binary: bytes) -> None:
        self._binary = bytes(memoryview(binary))

    def end(self, *, stores: bool) -> None:
        with self._lock:
            if stores and self._binary:
                self._table.store(self._table.context, self._binary, len(self._binary))
            self._table = None


def table(compiler: object, arena: Arena) -> Any:
    if compiler is None:
        return None
    if not isinstance(compiler, Compiler):
        raise PluginLoadError(
            f"compiler must be an instance of a Compiler subclass, not {compiler!r}"
        )
    flags = C.DSDK_GRAPH_NO_VIEWS * (not compiler.views)
    flags |= C.DSDK_GRAPH_INNER_COPIES * compiler.inner_copies
    return arena.struct(
        "dsdk_graph_table",
        _executables.launch,
        _executables.release,
        flags=flags,
        accepts=accepted(compiler.accepts, "the compiler"),
        alignment=compiler.alignment,
        max_nodes=compiler.max_nodes,
        max_operands=compiler.max_operands,
        claim=functools.partial(claim, compiler),
        compile=functools.partial(compile_graph, compiler),
        load=functools.partial(load, compiler) if compiler._loads() else None,
    )


def _values(pointer: Any, count: int) -> tuple[int | None, ...]:
    return tuple(None if x == C.DSDK_NO_VALUE else x for x in read_ints(pointer, count))


def _offset(tensor: Any, expressions: Sequence[int]) -> int:
    return expressions[tensor.expressions[2 * tensor.rank]] if expressions else int(tensor.offset)


def _node(node: Any, graph_inputs: int, expressions: Sequence[int]) -> Node:
    call = read_call(node.call, text_of(node.op), node.op_version, expressions=expressions)
    inputs = _values(node.inputs, len(call.inputs))
    offsets = tuple(
        0
        if value is None or value < graph_inputs
        else _offset(node.call.inputs[position], expressions)
        for position, value in enumerate(inputs)
    )
    return Node(call, inputs, read_ints(node.outputs, len(call.outputs)), offsets)


def _graph(graph: Any, extents: Extents) -> Graph:
    call, expressions = graph.call, extents.expressions
    inputs = tuple(read_tensor(call.inputs[i], expressions) for i in range(call.input_count))
    outputs = tuple(read_tensor(call.outputs[i], expressions) for i in range(call.output_count))

    def constant(position: int, number: int) -> Constant:
        raw = call.inputs[position]
        memory = allocations[raw.memory].memory if inputs[position].size else None
        return Constant(number, memory, raw.offset)

    ids = read_ints(graph.constant_ids, len(inputs))
    return Graph(
        nodes=tuple(
            _node(graph.nodes[i], len(inputs), expressions) for i in range(graph.node_count)
        ),
        inputs=inputs,
        outputs=outputs,
        results=read_ints(graph.outputs, len(outputs)),
        aliases=_values(graph.aliases, len(outputs)),
        constants=tuple(constant(i, number) if number else None for i, number in enumerate(ids)),
        symbols=extents.symbols,
    )


def claim(compiler: Compiler, device: Any, node: Any, group: Any, sink: Any) -> int:
    call = read_call(node.call, text_of(node.op), node.op_version)
    answer = compiler.claim(devices[device], call)
    # False would be group 0, and so read as a claim.
    if type(answer) is not int or not 0 <= answer < 2**64:
        raise TypeError(
            f"claim must return a group from 0 to 2**64 - 1, not {answer!r}; "
            "to decline, raise UnsupportedError"
        )
    group[0] = answer
    return OK


def compile_graph(
    compiler: Compiler, device: Any, graph: Any, compilation: Any, prepared: Any, sink: Any
) -> int:
    extents = Extents(graph)
    described, services = _graph(graph, extents), _Compilation(compilation)
    executable: Any = None
    try:
        executable = compiler.compile(devices[device], described, services)
    except Exception:
        if not services.cancelled:
            raise
    finally:
        services.end(stores=not extents.are_restricted)
    if services.cancelled:  # though the compiler caught that, or turned it into another error
        if isinstance(executable, Executable | SymbolicExecutable) and executable.release:
            executable.release()
        raise CancelledError("the compilation was cancelled")
    extents.add(executable, "compile", described, prepared)
    return OK


def load(
    compiler: Compiler, device: Any, graph: Any, binary: Any, size: int, prepared: Any, sink: Any
) -> int:
    extents = Extents(graph)
    described = _graph(graph, extents)
    executable = compiler.load(devices[device], described, ffi.buffer(binary, size)[:])
    extents.add(executable, "load", described, prepared)
    return OK
