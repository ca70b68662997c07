"""The graph extension: what compiled graphs compute, and how they are compiled and loaded."""

import base64
import contextlib
import functools
import itertools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from device_sdk import dtypes
from device_sdk.abi import C
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.cases import graph_shapes
from device_sdk.conformance.cases.graph_ops import every_op, one_op
from device_sdk.conformance.harness import stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import RawDevice, status_name
from device_sdk.conformance.harness.executables import (
    Arrays,
    Compilation,
    Compiler,
    Memory,
    Operands,
)
from device_sdk.conformance.harness.graph_builder import Declined, GraphBuilder, inputs_for
from device_sdk.conformance.harness.graph_runs import digest, exercise, judge, opened, run_judged
from device_sdk.conformance.harness.registry import add_case, case, case_with, expect
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import HostArray, Shape
from device_sdk.verify.subgraph import Subgraph

_DTYPES = (dtypes.float32, *dtypes.HALVES, dtypes.int32, np.dtype(np.int8))
Generator = Callable[[GraphBuilder], Subgraph]


def _generated(context: Context, generator: Generator, rows: int = 0) -> Subgraph:
    """In the first dtype that the compiler takes, and an awkward shape if it takes that.

    Cases with the same generator get the same graph, which a driver may then compile only once.
    """
    entropy = [context.seed, *generator.__name__.encode()]
    odd = np.random.default_rng(entropy).choice((7, 13, 17, 33, 37, 67), 2, replace=False).tolist()
    shapes: list[Shape] = [(odd[0] + rows, odd[1]), (32 + 32 * rows, 64)]
    for dtype, shape in itertools.product(_DTYPES, shapes):
        with contextlib.suppress(Declined):
            return generator(GraphBuilder(context, entropy, dtype, shape))
    raise CaseUnsupported("the compiler claims no such graph")


def _plain_inputs(context: Context, graph: Subgraph, turn: int) -> list[HostArray]:
    return inputs_for(graph, [context.seed, turn])


def _any_graph(
    context: Context, *generators: Generator, rows: int = 0
) -> tuple[Subgraph, Callable[[int], Arrays]]:
    """The first that the compiler claims, else one op; and the inputs of each turn."""
    for generator in generators:
        with contextlib.suppress(CaseUnsupported):
            graph = _generated(context, generator, rows)
            return graph, functools.partial(_plain_inputs, context, graph)
    graph, rounds = one_op(context)
    return graph, lambda turn: rounds[turn % len(rounds)]


@case_with("graph", opened)
def table(context: Context, compiler: Compiler) -> None:
    """The table's flags agree, and claim gives the same answer each time."""
    accepts = compiler.table.accepts
    lone = accepts & Accepts.NEGATIVE_STRIDES and not accepts & Accepts.STRIDES
    expect(not lone, "the compiler accepts negative strides, but not strides")
    expect(compiler.table.max_operands != 1, "max_operands is 1, and no graph has so few")
    graph, _ = _any_graph(context, graph_shapes.chain)
    for position in [*range(len(graph.nodes))] * 2:
        try:
            group = compiler.claim(graph, position)
        except CaseUnsupported as reason:
            message = f"it claimed {graph.nodes[position]} once, and then declined: {reason}"
            raise CaseFailed(message, "claim keeps state") from None
        expect(group == compiler.claim(graph, position), "a node's group changed")


def _shape(generator: Generator, context: Context) -> None:
    with opened(context) as compiler:
        graph = _generated(context, generator)
        classes = enumerate(("plain", "plain", "wide", "special"))
        rounds = [inputs_for(graph, [*context.entropy(), n], values) for n, values in classes]
        exercise(context, compiler, graph, rounds)


def _ops(dtype: dtypes.DType, context: Context) -> None:
    """Each op that the compiler claims is within its bound, as a kernel must be."""
    with opened(context) as compiler:
        reason, ran = f"the compiler claims no op in {dtype}", False
        for graph, rounds in every_op(context, dtype):
            try:
                exercise(context, compiler, graph, rounds)
                ran = True
            except CaseUnsupported as declined:
                reason = str(declined)
        if not ran:
            raise CaseUnsupported(reason)


for _generator in graph_shapes.SHAPES:
    add_case(f"graph/{_generator.__name__}", _shape, _generator, says=_generator.__doc__)
for _dtype in dtypes.ALL:
    add_case(f"graph/ops_{_dtype}", _ops, _dtype, quick=_dtype == np.float32, timeout_factor=10)


def _frozen(device: RawDevice, graph: Subgraph, inputs: Arrays) -> dict[int, Memory]:
    """The constants that have an offset, as slices of one allocation."""
    places = [i for i, x in enumerate(graph.inputs) if x.constant and x.alignment]
    slices = Memory.together(device, [(graph.inputs[i], inputs[i]) for i in places])
    return dict(zip(places, slices, strict=True))


@case_with("graph", opened)
def constants(context: Context, compiler: Compiler) -> None:
    """An id names a constant in any graph, for as long as some executable uses it."""
    graph, taller = (_generated(context, graph_shapes.with_constants, rows) for rows in (0, 1))
    turns = itertools.count()
    fault = "a constant is known by something other than its id, or freed while it is in use"

    def fresh(graph: Subgraph, like: Operands | None = None) -> Operands:
        """With those constants of `like` that fit, and new memory for all else."""
        turn = next(turns)
        inputs = inputs_for(graph, [*context.entropy(), turn])
        shared = _frozen(compiler.device, graph, inputs)
        for i, memory in like.constants.items() if like else ():
            if like and graph.inputs[i : i + 1] == like.graph.inputs[i : i + 1]:
                shared[i], inputs[i] = memory, like.arrays[i]
        return Operands(compiler.device, graph, inputs, turn, shared.items())

    first = fresh(graph)
    built = [(compiler.build(x), x) for x in (first, fresh(graph), fresh(taller, first))]
    for when in ("", ", after an executable with the same constants was released"):
        for executable, operands in built:
            run_judged(context, executable, fresh(operands.graph, operands), when, fault)
        built.pop(0)[0].release()


@case_with("graph", opened)
def in_order(context: Context, compiler: Compiler) -> None:
    """A launch waits its turn on the stream, and keeps what it needs from its call."""
    device = compiler.device
    graph, inputs = _any_graph(context, graph_shapes.scalars, graph_shapes.chain)
    executable = compiler.build(Operands(device, graph, inputs(0)))
    launches = [(Operands(device, graph, inputs(n), n), executable.workspace()) for n in (0, 1)]
    memories = [m for operands, _ in launches for m in (*operands.inputs, *operands.outputs) if m]

    def scenario(confirm: Callable[[], None]) -> None:
        for memory in memories:
            device.upload(memory.handle, memory.image)
        for operands, workspace in launches:
            executable.launch(operands, workspace)
        confirm()
        device.wait()
        for operands, _ in launches:
            fault = "a launch does not wait its turn, or shares state with the next"
            judge(context, operands, operands.results(), ", behind a stalled stream", fault)
        wipe()

    def wipe() -> None:
        for memory in memories:
            device.upload(memory.handle, np.zeros_like(memory.image))
        device.wait()

    wipe()
    stall.behind_uploads(device, scenario)


@case_with("graph", opened)
def concurrent(context: Context, compiler: Compiler) -> None:
    """One executable runs on several streams at once, launched from several threads."""
    device = compiler.device
    graph, inputs = _any_graph(context, graph_shapes.diamond, graph_shapes.chain, rows=400)
    launches = [Operands(device, graph, inputs(turn), turn) for turn in range(3)]
    executable = compiler.build(launches[0])
    streams = [device.create_stream() if device.driver.streams else None for _ in launches]
    workspaces = [executable.workspace() for _ in launches]
    fault = "launches of one executable share state"
    expected = [run_judged(context, executable, operands) for operands in launches]

    def launch(number: int) -> None:
        executable.launch(launches[number], workspaces[number], streams[number])

    with ThreadPoolExecutor(len(launches)) as threads:
        dedicated = device.driver.core.threading == C.DSDK_THREADING_DEDICATED
        for _ in range(8):
            list((map if dedicated else threads.map)(launch, range(len(launches))))
            for stream in streams:
                device.wait(stream)
            for operands, before in zip(launches, expected, strict=True):
                if digest(results := operands.results()) != digest(before):
                    judge(context, operands, results, ", with other launches running", fault)


@case_with("graph", opened)
def progress(context: Context, compiler: Compiler) -> None:
    """The fraction that compile reports lies between 0 and 1, and never falls."""
    graph, inputs = _any_graph(context, graph_shapes.chain)
    compiler.build(Operands(compiler.device, graph, inputs(0)), compilation := Compilation())
    fractions = compilation.fractions
    if not fractions:
        raise CaseUnsupported("compile reports no progress")
    shown = ", ".join(f"{x:.4g}" for x in fractions[:20])
    expect(all(0 <= x <= 1 for x in fractions), f"progress is not within 0 and 1: {shown}")
    expect(fractions == sorted(fractions), f"progress falls: {shown}")


@case_with("graph", opened)
def cancellation(context: Context, compiler: Compiler) -> None:
    """When progress answers DSDK_CANCELLED, compile frees what it has made and returns that."""
    graph, inputs = _any_graph(context, graph_shapes.with_constants, graph_shapes.chain)
    operands = Operands(compiler.device, graph, inputs(0))

    def is_cancelled(at: int) -> bool:
        answer, executable = compiler.attempt(graph, operands.constants, told := Compilation(at))
        if told.was_cancelled and answer.status != C.DSDK_CANCELLED:
            fraction, found = told.fractions[at], status_name(answer.status)
            message = f"compile was cancelled at {fraction:.3g}, and returned {found}"
            raise CaseFailed(message, "the answer of progress is ignored")
        if executable:
            executable.release()
        return told.was_cancelled

    at_once = is_cancelled(0)
    executable = compiler.build(operands, whole := Compilation())
    run_judged(context, executable, operands, ", after a cancelled compilation")
    executable.release()
    last = max(len(whole.fractions) - 1, 0)
    if not any([at_once, *map(is_cancelled, {last // 2, last})]):
        raise CaseUnsupported("compile reports no progress, so it cannot be cancelled")
    with contextlib.suppress(CaseUnsupported):
        # Other programs take memory too, but not the same amount each time.
        free = [compiler.device.statistics()[0] for _ in range(5) if is_cancelled(last)]
        if len(lost := {a - b for a, b in itertools.pairwise(free)}) == 1 and len(free) == 5:
            expect(min(lost) <= 0, f"each cancellation leaks {min(lost)} bytes of the device")


@case("graph")
def binary(context: Context) -> None:
    """A stored binary gives the same results in another instance, and in another process."""

    def build(compiler: Compiler, source: Compilation | bytes, when: str) -> list[str]:
        graph, inputs = _any_graph(context, graph_shapes.with_constants, graph_shapes.chain)
        if isinstance(source, bytes):  # other handles, and other bytes where the old ones were
            Operands(compiler.device, graph, inputs(1))
        operands = Operands(compiler.device, graph, inputs(0))
        executable = compiler.build(operands, source)
        fault = "the binary holds a handle, an id or an address" * bool(when)
        return [digest(run_judged(context, executable, operands, when, fault)) for _ in range(2)]

    with opened(context) as compiler:
        if not compiler.table.load:
            raise CaseUnsupported("the compiler has no load")
        if context.carried:
            encoded, digests = json.loads(context.carried)
        else:
            digests = build(compiler, compilation := Compilation(), "")
            if not compilation.binary:
                raise CaseUnsupported("compile stores no binary")
            encoded = base64.b64encode(compilation.binary).decode()
    when = f", loaded in another {'process' if context.carried else 'instance'}"
    with opened(context) as compiler:
        loaded = build(compiler, base64.b64decode(encoded), when)
        repeatable = len(set(digests)) == len(set(loaded)) == 1
        expect(loaded == digests or not repeatable, f"the results are not the same bits{when}")
    context.carry = json.dumps([encoded, digests])
