"""The graph compiler: a chain of elementwise ops becomes one kernel, chain.cl.

The generated text holds only names from this package, dtypes' names and numbers. It depends on no
extent, stride or scalar's value, so equal chains share one program.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import (
    Accepts,
    Call,
    Compilation,
    Compiler,
    Executable,
    Graph,
    SymbolicExecutable,
    Tensor,
)
from device_sdk_opencl_gpu.kernels import elementwise, sources, steps
from device_sdk_opencl_gpu.kernels.space import SLOTS, Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.runtime import programs
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_OPS = {f"dsdk.{op}": op for op in (*elementwise.OPS, "copy", "cast", "where")}
_OPERAND_BYTES = 16  # a pointer and an offset


class ChainCompiler(Compiler):
    accepts = ~Accepts.BAD_INDICES
    views = False
    symbolic = True
    max_nodes = 64  # past this, a build takes longer than another pass over memory ever repays
    max_operands = 32  # OpenCL's full profile promises 1,024 bytes of arguments

    def claim(self, device: OpenCLDevice, call: Call) -> int:
        if call.op not in _OPS or call.op_version != 1:
            raise UnsupportedError("only elementwise ops are compiled")
        for tensor in (*steps.required(call, 3), *call.outputs):
            sources.require_real(device.profile, tensor.dtype)
        return int.from_bytes(hashlib.sha256(repr(call.outputs[0].shape).encode()).digest()[:8])

    def compile(
        self, device: OpenCLDevice, graph: Graph, compilation: Compilation
    ) -> Executable | SymbolicExecutable:
        compilation.progress(0)  # OpenCL's build tells no progress, and cannot be stopped
        chain = _Chain(device, graph)
        compilation.store(chain.binary())
        compilation.progress(1)
        return chain.executable()

    def load(
        self, device: OpenCLDevice, graph: Graph, binary: bytes
    ) -> Executable | SymbolicExecutable:
        chain = _Chain(device, graph)
        if not programs.have_one_source(binary, chain.binary(binary)):
            raise UnsupportedError("the binary was built from other source")
        return chain.executable()


class _Chain:
    """A graph's source, which serves all its extents."""

    def __init__(self, device: OpenCLDevice, graph: Graph) -> None:
        operands = len(graph.inputs) + len(graph.outputs)
        if (operands + 1) * _OPERAND_BYTES > device.found.device.max_parameter_size:
            raise UnsupportedError(f"a kernel of this device cannot take {operands} operands")
        self._device, self._graph = device, graph
        self._source = sources.Source(
            ("chain.cl",), elementwise.CONSTANTS, generated=_generate(graph)
        )
        # The program's own dtype only sets the width of the vectors.
        self._widest = np.dtype(f"u{max(4, *(x.dtype.itemsize for x in graph.values))}")

    def binary(self, offered: bytes = b"") -> bytes:
        """Builds the program. For a graph with symbols, it is that for extents of a usual size."""
        call = Call("chain", (), (), {}) if self._graph.symbols else self._call(int)
        return sources.program(self._device, self._source, self._widest, call, offered).binary

    def executable(self) -> Executable | SymbolicExecutable:
        return SymbolicExecutable(self._at) if self._graph.symbols else self._at(int)

    def _call(self, evaluate: Callable[[int], int]) -> Call:
        def sized(x: Tensor) -> Tensor:
            shape, strides = (tuple(map(evaluate, ints)) for ints in (x.shape, x.strides))
            return dataclasses.replace(x, shape=shape, strides=strides)

        graph = self._graph
        if len({tuple(map(evaluate, x.shape)) for x in graph.values if not x.is_scalar}) > 1:
            raise UnsupportedError("a chain's values must have one shape")
        return Call("chain", tuple(map(sized, graph.inputs)), tuple(map(sized, graph.outputs)), {})

    def _at(self, evaluate: Callable[[int], int]) -> Executable:
        call = self._call(evaluate)
        program = sources.program(self._device, self._source, self._widest, call)
        axes = axes_of(call.outputs[0].shape, *_in_memory(call))
        space = Space(simplify(axes), program.width)
        plan = [field for bank in _banks(call) for field in space.fields(bank)]
        operands = [*(steps.OUT - i for i in range(len(call.outputs))), *range(len(call.inputs))]
        step = steps.independent(program, "chain", space.runs, operands, plan)
        return steps.executable(self._device, call, [step])


def _in_memory(chain: Graph | Call) -> list[Tensor]:
    """The operands that take a slot each, in order."""
    return [x for x in (*chain.outputs, *chain.inputs) if x and not x.is_scalar]


def _banks(chain: Graph | Call) -> range:
    return range(ceil_div(len(_in_memory(chain)), SLOTS))


def _generate(graph: Graph) -> str:
    """What chain.cl needs. Value N is the variable vN."""
    bits = [sources.stored_type(x.dtype) for x in graph.values]
    slots = (f"run{i // SLOTS}, s{i % SLOTS}" for i in range(len(_in_memory(graph))))
    stores = [
        f"STORE_BITS({bits[value]}, out{i}, {next(slots)}, v{value});"
        for i, value in enumerate(graph.results)
    ]
    expressions = [
        f"SCALAR({bits[i]}, in{i})"
        if x.is_scalar
        else f"LOAD_BITS({bits[i]}, in{i}, {next(slots)})"
        for i, x in enumerate(graph.inputs)
    ]
    libraries: dict[tuple[tuple[str, ...], sources.DType, int], str] = {}

    def library(files: tuple[str, ...], dtype: sources.DType, op: int) -> str:
        return libraries.setdefault((files, dtype, op), f"_{len(libraries)}")

    for node in graph.nodes:
        expressions.append(_expression(node.call, [f"v{x}" for x in node.inputs], library))
    body = [f"RUN({bank});" for bank in _banks(graph)]
    body += [f"VECTOR({bits[i]}) v{i} = {text};" for i, text in enumerate(expressions)]
    names = [f"out{i}" for i in range(len(stores))] + [f"in{i}" for i in range(len(graph.inputs))]
    lines = [
        sources.instance(files, dtype, suffix, ONLY_OP=op)
        for (files, dtype, op), suffix in libraries.items()
    ]
    lines.append(f"#define PARAMETERS {', '.join(f'OPERAND({name})' for name in names)}")
    lines.append(" \\\n  ".join(["#define BODY", *body, *stores]))
    return "\n".join(lines)


def _expression(
    call: Call, inputs: Sequence[str], library: Callable[[tuple[str, ...], sources.DType, int], str]
) -> str:
    """The bits of a node's output. `library` gives the suffix of the functions for a dtype."""
    op, dtype, result = _OPS[call.op], steps.required(call, 1)[0].dtype, call.outputs[0].dtype
    if op == "copy":
        return inputs[0]
    if op == "where":
        return f"WHERE({sources.stored_type(result)}, {', '.join(inputs)})"
    if op == "cast":
        suffix = library(("conversions.cl",), dtype, -1)
        return f"to_{result.name}{suffix}(widen{suffix}({inputs[0]}))"
    suffix = library(elementwise.files(op, dtype), dtype, elementwise.OPS.index(op))
    operands = [f"widen{suffix}({x})" for x in inputs] + [f"SPLAT{suffix}(0)"] * (3 - len(inputs))
    applied = f"apply{suffix}(OP_{op.upper()}, {', '.join(operands)})"
    return f"narrow{suffix}({applied})" if result == dtype else f"CONVERT(uchar, {applied})"
