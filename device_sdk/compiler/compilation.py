"""Has the plugin compile a partition: once for all extents if it can, and else for each."""

import hashlib
import os
import struct
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import device_sdk
from device_sdk import status
from device_sdk._native import Array, Compilation, Executable
from device_sdk.compiler import binary_cache, kernels
from device_sdk.compiler.constants import constant_of
from device_sdk.compiler.partitioning import Partition
from device_sdk.compiler.records import Records, records_of, with_expressions
from device_sdk.compiler.steps import Step
from device_sdk.ops.values import Value
from device_sdk.runtime import discovery
from device_sdk.runtime.device import Device
from device_sdk.runtime.tables import Compiler
from device_sdk.symbolic.integers import Symbols, example, same
from device_sdk.symbolic.recipes import Deferred, substitute

#: Seconds after which a compilation that is still going on gets a progress bar.
PROGRESS_DELAY = 0.5

# An executable lives as long as a program uses it. Equal layers of a model share one.
_executables: weakref.WeakValueDictionary[Any, Executable] = weakref.WeakValueDictionary()


class _Graph:
    """A partition, with all that is needed to compile it at any extents."""

    def __init__(
        self,
        device: Device,
        compiler: Compiler,
        partition: Partition,
        constants: Mapping[int, Array],
    ) -> None:
        self.device, self.compiler, self.name = device, compiler, partition.as_step().name
        self.fixed = [
            (constants[x.slot], x) if x.slot in constants and _is_one_view(x) else None
            for x in partition.inputs.values()
        ]
        self.ids = tuple(
            constant_of(x[0]).id_of(x[1].layout, x[0]._offset + int(x[1].offset)) if x else 0
            for x in self.fixed
        )
        self.first: Executable | None = None
        self.checks_indices = any(
            node.op and kernels.checks_indices(compiler, node.op) for node in partition.nodes
        )

    def executable(self, records: Records) -> Executable | str:
        """Or the reason why the compiler declined."""
        key = (self.device, records, repr([node.attributes for node in records.nodes]), self.ids)
        carried = binary_cache.carried.get() if self.compiler.loads else None
        if (executable := _executables.get(key)) is not None and not (carried and carried.collects):
            return executable
        device, operands = self.device, list(records.operands)
        for position, pair in enumerate(self.fixed):
            if pair:
                pair[0]._await()  # the compiler may read it
                own = operands[position]
                operands[position] = (*own[:3], pair[1].offset, pair[0], *own[5:])
        executable = Executable(status.label_of(self.name), records.input_count, (*operands,), ())
        executable.checks_indices = self.checks_indices
        compilation = _compilation(device, executable, records, self.ids)
        name = _binary_name(device, records, self.fixed) if self.compiler.loads else ""
        portable = _binary_name(device, records, self.fixed, portable=True) if carried else ""
        binary = carried.binaries.get(portable) if carried else None
        binary = binary or (binary_cache.read(device._plugin.name, name) if name else None)
        loaded = binary is not None and compilation.run(binary) is None
        if not loaded:
            title = f"{device}: compiling {len(records.nodes)} nodes"
            if (reason := run(compilation, title)) is not None:
                return kernels.quoted(reason)
            if name and (binary := compilation.binary):
                binary_cache.write(device._plugin.name, name, binary)
        if carried and carried.collects and binary:
            carried.binaries[portable] = binary
        if os.environ.get("DEVICE_SDK_LOG") == "debug":
            how = "loaded from the cache" if loaded else "compiled"
            print(f"{device}: {self.name} was {how}", file=sys.stderr)
        _executables[key] = executable
        return executable

    def at_new_extents(self, records: Records) -> Executable | bool:
        """False unless the compiler claims the nodes for one group there too, and compiles them."""
        groups = {
            kernels.claim_request(self.device, node.op, node.version, node.request)
            for node in records.nodes
        }
        if len(groups) > 1 or isinstance(groups.pop(), str):
            return False
        executable = self.executable(records)
        return isinstance(executable, Executable) and executable

    def for_all_extents(self, records: Records, symbols: Symbols) -> Deferred | None:
        """None if the compiler declines it, or its example."""
        described, values = with_expressions(records, symbols)
        if not described.symbols or isinstance(generic := self.executable(described), str):
            return None
        packed = Deferred(struct.Struct(f"{len(values)}q").pack, *values)
        action = Deferred(Executable.resized, generic, self.device, records.operands, (), packed)
        return action if substitute(action, symbols, symbols.examples) else None


def _is_one_view(x: Value) -> bool:
    return not x.layout.is_symbolic and x.layout.size > 0 and same(x.offset, example(x.offset))


def compile_partition(
    device: Device,
    compiler: Compiler,
    partition: Partition,
    constants: Mapping[int, Array],
    symbols: Symbols | None = None,
) -> Step | str:
    """The step that runs a partition, or the reason why the compiler declined it.

    `constants` has the slots that will hold the same frozen array at every launch.
    """
    step, graph = partition.as_step(), _Graph(device, compiler, partition, constants)
    records = records_of(device, partition)
    first = substitute(records, symbols, symbols.examples) if symbols else records
    is_wanted = first is not records and compiler.is_symbolic
    if symbols and is_wanted and (action := graph.for_all_extents(records, symbols)):
        return step._replace(action=action)
    if isinstance(executable := graph.executable(first), str):
        return executable
    if first is records:
        return step._replace(action=executable)
    graph.first = executable  # so that the first run finds it
    return step._replace(action=Deferred(graph.at_new_extents, records))


def _packed(numbers: Sequence[int], code: str = "I") -> bytes:
    return struct.pack(f"{len(numbers)}{code}", *numbers)


def _compilation(
    device: Device, call: Executable, records: Records, ids: Sequence[int]
) -> Compilation:
    nodes = tuple(
        (
            node.op,
            node.version,
            Executable(0, len(node.inputs), node.operands, node.attributes),
            _packed(node.inputs),
            _packed(node.outputs),
        )
        for node in records.nodes
    )
    count = records.input_count + sum(len(node.outputs) for node in records.nodes)
    lists = _packed(records.outputs), _packed(records.aliases), _packed(ids, "Q")
    table = records.symbols, records.expression_count, records.expressions
    return Compilation(device, call, nodes, count, *lists, *table)


def environment(device: Device, *, portable: bool) -> tuple[Any, ...]:
    """All that a binary depends on, besides its graph."""
    plugin, info = device._plugin, device.info
    versions = (device_sdk.__version__, plugin.version, info.name, info.driver_version)
    code: Any = discovery.code_stamps.get(plugin.table_address)
    if portable:
        code = plugin.name, discovery.code_digests(plugin.table_address)
    return versions, code, sorted(device.options.items())


def _binary_name(
    device: Device,
    records: Records,
    fixed: Sequence[tuple[Array, Value] | None],
    *,
    portable: bool = False,
) -> str:
    contents = [x and (constant_of(x[0]).digest, x[0]._offset + x[1].offset) for x in fixed]
    key = (*environment(device, portable=portable), records.identity, contents)
    return hashlib.sha256(repr(key).encode()).hexdigest()


def run(compilation: Compilation, title: str) -> str | None:
    """Compiles on another thread, so that this one can draw a bar and answer Ctrl-C."""
    outcome: Future[str | None] = Future()

    def work() -> None:
        try:
            outcome.set_result(compilation.run(None))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="device-sdk compiler", daemon=True)
    try:
        thread.start()
        if wait([outcome], PROGRESS_DELAY).not_done:
            _show_progress(compilation, outcome, title)
    except BaseException:
        compilation.cancel()
        if thread.ident is not None:
            wait([outcome], PROGRESS_DELAY)  # a compiler that cannot stop finishes on its own
        raise
    return outcome.result()


def _show_progress(compilation: Compilation, outcome: Future[Any], title: str) -> None:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(file=sys.stderr)
    hidden = not console.is_terminal
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=1.0)
        while wait([outcome], 0.05).not_done:
            bar.update(task, completed=compilation.fraction)
