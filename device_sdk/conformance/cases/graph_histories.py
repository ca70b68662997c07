"""The life of one executable: long runs, queues, leaks, and large binaries in another process."""

import base64
import contextlib
import copy
import dataclasses
import gc
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.cases import graph_idioms, graph_scale
from device_sdk.conformance.harness import graph_probes, graph_runs, stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.executables import Compilation, Compiler, Memory, Operands
from device_sdk.conformance.harness.graph_probes import ProbeBuilder, Setting
from device_sdk.conformance.harness.graph_runs import Workload, digest, judge, opened, run_judged
from device_sdk.conformance.harness.graph_terms import Term, Terms, parse
from device_sdk.conformance.harness.graph_values import EXACT, TURNS
from device_sdk.conformance.harness.graph_vocabulary import X, Y, language_of, sampled_calls
from device_sdk.conformance.harness.leaks import find as find_leak
from device_sdk.conformance.harness.registry import add_case, case, case_with
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import Shape
from device_sdk.verify.subgraph import Input

#: The first that the compiler claims is run. It has all that an executable might keep.
_STATEFUL = (
    "(x @ Y + x @ z) * s - sum(x * y, axes=-1, keepdims=True)",
    "(x @ Y + x @ z) - y",
    "(x * Y + z) * s - y",
    "x * Y + z",
)


def _workloads(
    context: Context, wanted: Sequence[tuple[Terms, Shape | None]], turns: Sequence[int]
) -> Iterator[Workload]:
    """Those that the compiler claims, in its first dtype, side by side."""
    builder = ProbeBuilder(context, [context.seed])
    for v in list(language_of(context).values())[:1]:
        found = (
            builder.probe(terms, Setting(v.dtype, shape or v.shape)) for terms, shape in wanted
        )
        for batch in graph_probes.batches(filter(None, found), builder.limits):
            yield graph_runs.workload_of(batch, builder.rng, turns)


def _stateful(context: Context, shape: Shape | None = None) -> Workload:
    forms = [f.term for v in language_of(context).values() for f in v.closed]
    plain = ((x(x(X, Term("Y")), Y),) for x in forms if x.name != "copy")
    for terms in (*map(parse, _STATEFUL), *plain):
        for workload in _workloads(context, [(terms, shape)], TURNS):
            return workload
    raise CaseUnsupported("the compiler claims no such graph")


def _launch_often(context: Context, compiler: Compiler, count: int, queued: int) -> None:
    device, (graph, rounds) = compiler.device, _stateful(context)
    first = Operands(device, graph, rounds[0])
    sets = [
        first,
        *(Operands(device, graph, rounds[n], n, first.constants.items()) for n in (1, 2)),
    ]
    executable = graph_runs.build(context, compiler, first)
    known = [digest(run_judged(context, executable, operands)) for operands in sets]
    workspace = executable.workspace()

    def writing(number: int, outputs: list[Memory]) -> Operands:
        (operands := copy.copy(sets[number])).outputs = outputs
        return operands

    def check(operands: Operands, number: int, when: str) -> None:
        results = [x.inspect("an output", writable=True) for x in operands.outputs]
        if digest(results) != known[number]:
            judge(context, operands, results, when, "a launch is lost, or mixed up with another")

    # Each of two sets of outputs always holds the results of other inputs than the next.
    for launch in range(count):
        operands = writing(number := (launch + 1) % 3, sets[launch % 2].outputs)
        executable.launch(operands, workspace)
        device.wait()
        check(operands, number, f", in launch {launch + 4}")

    def scenario(confirm: Callable[[], None]) -> None:
        for operands in launches:
            executable.launch(operands, workspace)
        confirm()
        device.wait()
        for launch, operands in enumerate(launches):
            check(operands, launch % 3, f", in launch {launch + 1} of {queued} with no wait")

    specs = [Input(graph.layouts[x.value], x.alignment) for x in graph.outputs]
    fresh = ([Memory(device, x).uploaded() for x in specs] for _ in range(queued))
    launches = [writing(launch % 3, outputs) for launch, outputs in enumerate(fresh)]
    with contextlib.suppress(CaseUnsupported):  # then no work ever waits
        stall.behind_uploads(device, scenario)
    for operands in sets:
        operands.results()  # which finds an input that has changed


def _long_run(count: int, queued: int, context: Context) -> None:
    """Every one of very many launches is right, whether or not the host waits between them."""
    with opened(context) as compiler:
        _launch_often(context, compiler, count, queued)


add_case("graph/long_run", _long_run, 530, 70, timeout_factor=10)
add_case("graph/more_long_run", _long_run, 4200, 1100, quick=False, timeout_factor=10)


@case_with("graph", opened)
def slices(context: Context, compiler: Compiler) -> None:
    """Launches read successive slices of the same allocations, as batches of a data set."""
    declared, device = context.plugin.compiler, compiler.device
    if not (declared and declared.accepts & Accepts.OFFSETS):
        raise CaseUnsupported("the compiler takes no offsets")
    graph, rounds = _stateful(context)
    moving = [i for i, x in enumerate(graph.inputs) if not (x.scalar or x.constant)]
    alignment = max(declared.alignment, 64)
    inputs = [
        x._replace(alignment=alignment) if i in moving else x for i, x in enumerate(graph.inputs)
    ]
    graph = dataclasses.replace(graph, inputs=tuple(inputs))
    parts = {i: Memory.together(device, [(inputs[i], x[i]) for x in rounds[:3]]) for i in moving}
    first = Operands(device, graph, rounds[0], shared=[(i, parts[i][0]) for i in moving])
    executable = graph_runs.build(context, compiler, first)
    for n in (0, 1, 2, 0):
        shared = [*first.constants.items(), *((i, parts[i][n]) for i in moving)]
        operands = Operands(device, graph, rounds[n], shared=shared)
        fault = "an executable remembers an offset of an earlier launch"
        run_judged(context, executable, operands, f", on slice {n}", fault)


@case_with("graph", opened)
def leaks(context: Context, compiler: Compiler) -> None:
    """Neither a launch, nor an executable that is built and released, loses memory."""
    device, (graph, rounds) = compiler.device, _stateful(context, (128, 128))
    gauges = device.driver.lent_blocks, device.free_bytes

    def build(times: int) -> None:
        for _ in range(times):  # with new constants, which it may pack
            executable = compiler.build(operands := Operands(device, graph, rounds[0]))
            executable.release()
            graph_runs.free(operands)
        gc.collect()  # or the suite's own garbage would hide a leak when it goes

    if lost := find_leak(build, 2, *gauges, compiles=True):
        raise CaseFailed(f"each executable that is released loses {lost}", "a leak")
    graph, rounds = _stateful(context)
    executable = compiler.build(operands := Operands(device, graph, rounds[0]))
    workspace = executable.workspace()

    def launch(times: int) -> None:
        for _ in range(times):
            executable.launch(operands, workspace)
            device.wait()
        gc.collect()

    if lost := find_leak(launch, 48, *gauges):
        raise CaseFailed(f"each launch loses {lost}", "a leak")


def _large(context: Context) -> list[Workload]:
    """Many kinds of node and attribute, many nodes, far views, and a megabyte of constants."""
    builder = ProbeBuilder(context, [context.seed])
    layers = [
        (parse(text), None) for text in (*graph_idioms.FINE_ATTRIBUTES, *graph_idioms.LAYERS[::3])
    ]
    for dtype in list(language_of(context))[:1]:
        layers += [((call,), None) for _, call in sampled_calls(context, builder, dtype, 2)]
    views = parse("copy((x + y).T), flipped(x * y) + tail(x * 0.1), x.mirrored - 1e-08, x + nan")
    layers += [((x,), None) for x in views]
    weights = [(parse("x * Y + Y2"), (384, 704)), (parse("x @ Y"), (2, 520))]
    weights += [(parse("tail(x + y) * tail(x * y)"), (2, 70_001))]  # views at large offsets
    found = [itertools.islice(_workloads(context, x, [EXACT]), 2) for x in (layers, weights)]
    return [*itertools.chain(*found), *itertools.islice(graph_scale.deep(context, 300), 1)]


def _with_fixed_ids(operands: Operands, graph: int) -> Operands:
    for position, memory in operands.constants.items():
        memory.constant_id = (1 << 50) + (graph << 20) + position
    return operands


@case("graph")
def large_binary(context: Context) -> None:
    """Binaries of many nodes, or of large constants, give the right results in another process."""
    with opened(context) as compiler:
        if not compiler.table.load:
            raise CaseUnsupported("the compiler has no load")
        stored: dict[str, str] = json.loads(context.carried or "{}")
        for number, (graph, rounds) in enumerate(_large(context)):
            name = str(number)
            if (context.carried and name not in stored) or not graph_runs.fits(compiler, graph):
                continue
            with contextlib.suppress(CaseUnsupported):
                if context.carried:
                    # Other weights now have the old handles and ids, and are in use.
                    others = Operands(compiler.device, graph, [*map(np.zeros_like, rounds[0])])
                    graph_runs.build(context, compiler, _with_fixed_ids(others, number))
                    operands = Operands(compiler.device, graph, rounds[0], 1)  # at other handles
                    binary = zlib.decompress(base64.b64decode(stored[name]))
                    loaded = graph_runs.build(context, compiler, operands, binary)
                    when = ", loaded in another process"
                    run_judged(context, loaded, operands, when, graph_runs.LOSES)
                else:
                    operands = _with_fixed_ids(Operands(compiler.device, graph, rounds[0]), number)
                    graph_runs.build(context, compiler, operands, compilation := Compilation())
                    if compilation.binary:
                        packed = zlib.compress(compilation.binary, 1)
                        stored[name] = base64.b64encode(packed).decode()
    if not stored:
        raise CaseUnsupported("compile stores no binary")
    context.carry = json.dumps(stored)
