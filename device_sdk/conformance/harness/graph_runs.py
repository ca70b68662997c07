"""Compiles a graph, launches it, and judges what it gives."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from device_sdk import layout as views
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.harness import graph_diagnosis, graph_probes
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.executables import (
    Arrays,
    Compilation,
    Compiler,
    Executable,
    Operands,
)
from device_sdk.conformance.harness.graph_probes import Batch, Probe
from device_sdk.conformance.harness.graph_values import TURNS, Values
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import HostArray
from device_sdk.runtime.guard_bytes import POISONS
from device_sdk.verify import propagation
from device_sdk.verify.replay import Snapshot
from device_sdk.verify.subgraph import Subgraph

#: A graph, and the inputs of each of its launches. Its constants are the same in all.
Workload = tuple[Subgraph, Sequence[Arrays]]
REMEMBERS = "an executable remembers a scalar, a handle or the contents of an earlier launch"
LOSES = "the binary loses something, or holds a handle, an id or an address"


@contextlib.contextmanager
def opened(context: Context) -> Iterator[Compiler]:
    """The compiler of a new instance of the plugin."""
    if context.device._plugin.compiler is None:
        raise CaseUnsupported("the plugin has no graph compiler")
    with context.opened() as device:
        yield Compiler(device)


def digest(results: Arrays) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest()


def judge(context: Context, given: Operands, results: Arrays, when: str, fault: str) -> None:
    """`fault` is to blame if the same graph is right when it is launched once, plainly."""
    snapshot = Snapshot(given.graph, given.arrays)
    if finding := propagation.judge(*snapshot, results, context.profile_of):
        raise graph_diagnosis.explained(context, snapshot, finding, when, fault)


@contextlib.contextmanager
def _shrinking(context: Context, operands: Operands, when: str) -> Iterator[None]:
    """Adds to the failure of a call, or to damage, the smallest graph that shows it."""
    try:
        yield
    except CaseFailed as failure:
        snapshot, message = Snapshot(operands.graph, operands.arrays), f"{failure}{when}"
        snapshot, message = graph_diagnosis.shrunk_error(context, snapshot) or (snapshot, message)
        details = (graph_diagnosis.listing(snapshot.graph),)
        raise CaseFailed(message, failure.fault, details) from None


def build(
    context: Context,
    compiler: Compiler,
    operands: Operands,
    source: Compilation | bytes | None = None,
) -> Executable:
    with _shrinking(context, operands, ""):
        return compiler.build(operands, source)


def run_judged(
    context: Context, executable: Executable, operands: Operands, when: str = "", fault: str = ""
) -> list[HostArray]:
    with _shrinking(context, operands, when):
        results = executable.run(operands)
    judge(context, operands, results, when, fault)
    return results


def refill(operands: Operands, arrays: Arrays) -> Operands:
    """Puts other values into the same memory, and poison into the outputs."""
    operands.arrays = arrays
    for output in operands.outputs:
        output.image[...] = POISONS[0]
    for memory, values in zip(operands.inputs, arrays, strict=True):
        if memory and not memory.constant_id:
            views.host_view(memory.image, memory.layout, memory.offset)[...] = values
    for memory in dict.fromkeys((*operands.inputs, *operands.outputs)):
        if memory and not memory.constant_id:
            memory.device.upload(memory.handle, memory.image, memory.base)
    return operands


def free(*launches: Operands) -> None:
    """Their executables must have been released."""
    for memory in dict.fromkeys(m for x in launches for m in (*x.inputs, *x.outputs) if m):
        memory.device.deallocate(memory.handle)


def _show_last(graph: Subgraph) -> None:
    """Makes the graph this process's only output, which is what the report of a crash shows."""
    os.ftruncate(sys.stderr.fileno(), 0)
    os.lseek(sys.stderr.fileno(), 0, os.SEEK_SET)
    print(graph_diagnosis.listing(graph), file=sys.stderr, flush=True)


def _apart(graph: Subgraph, rounds: Sequence[Arrays]) -> Iterator[Workload]:
    for positions in graph.components(range(len(graph.nodes))):
        part, reads = graph.part(positions)
        if part.outputs:
            yield part, [[inputs[x.value] for x in reads] for inputs in rounds]


def exercise(
    context: Context,
    compiler: Compiler,
    graph: Subgraph,
    rounds: Sequence[Arrays],
    *,
    reloads: bool = False,
) -> None:
    """One executable: again in the same memory, and then with other handles and offsets each time.

    With `reloads`, its binary is loaded and launched too.
    """
    if context.shrinks:  # the case has crashed, so each part goes first by itself
        for workload in (*_apart(graph, rounds), (graph, rounds)):
            _show_last(workload[0])
            _exercise(context, compiler, *workload, reloads=reloads)
    else:
        _exercise(context, compiler, graph, rounds, reloads=reloads)


def _exercise(
    context: Context, compiler: Compiler, graph: Subgraph, rounds: Sequence[Arrays], reloads: bool
) -> None:
    device = compiler.device
    launches = [first := Operands(device, graph, rounds[0])]
    try:
        built = [build(context, compiler, first, compilation := Compilation())]
    except CaseUnsupported:
        free(first)
        raise
    results = run_judged(context, built[0], first)
    if reloads and compilation.binary and compiler.table.load:
        launches.append(other := Operands(device, graph, rounds[0], 1))
        with contextlib.suppress(CaseUnsupported):
            built.append(build(context, compiler, other, compilation.binary))
            if digest(loaded := built[1].run(other)) != digest(results):
                judge(context, other, loaded, ", loaded from its binary", LOSES)
    for turn, inputs in enumerate(rounds[1:], 1):
        if turn == 1:
            operands = refill(first, inputs)
        else:
            operands = Operands(device, graph, inputs, turn, first.constants.items())
            launches.append(operands)
        run_judged(context, built[0], operands, f", in launch {turn + 1}", REMEMBERS)
    for executable in built:
        executable.release()
    free(*launches)


def exercise_in_halves(
    context: Context, compiler: Compiler, graph: Subgraph, rounds: Sequence[Arrays], **how: bool
) -> str:
    """Where a graph is declined its first half is tried. Returns the reason if nothing is left."""
    while True:
        try:
            exercise(context, compiler, graph, rounds, **how)
        except CaseUnsupported as declined:
            graph, reads = graph.part(range(len(graph.nodes) // 2))
            if not graph.outputs:
                return str(declined)
            rounds = [[inputs[x.value] for x in reads] for inputs in rounds]
        else:
            return ""


def accepts_aliasing(context: Context) -> bool:
    limits = context.device._plugin.compiler
    return bool(limits and limits.accepts & Accepts.ALIASING)


def fits(compiler: Compiler, graph: Subgraph) -> bool:
    """Whether the device has the memory for all its values."""
    size = sum(x.high - x.low for x in graph.layouts)
    return compiler.device.usable_size(size) >= size


def workload_of(batch: Batch, rng: np.random.Generator, turns: Sequence[int] = TURNS) -> Workload:
    source = Values(rng)
    return batch.graph(rng), [batch.inputs(source, turn) for turn in turns]


def run_probes(
    context: Context,
    compiler: Compiler,
    probes: Iterable[Probe],
    turns: Sequence[int] = TURNS,
    *,
    reloads: bool = False,
) -> int:
    """Returns how many ran. A graph that is declined is tried in halves, as the host would."""
    limits, rng = context.device._plugin.compiler, np.random.default_rng(context.entropy())
    assert limits

    def ran(probes: Iterable[Probe]) -> int:
        count = 0
        for batch in graph_probes.batches(probes, limits):
            try:
                exercise(context, compiler, *workload_of(batch, rng, turns), reloads=reloads)
                count += len(batch.probes)
            except CaseUnsupported:
                if half := len(batch.probes) // 2:
                    count += ran(batch.probes[:half]) + ran(batch.probes[half:])
        return count

    return ran(probes)
