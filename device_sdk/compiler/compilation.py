"""Turns a partition into the ABI's records, and those into an executable."""

import hashlib
import os
import struct
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import device_sdk
from device_sdk import status
from device_sdk._native import Array, Compilation, Executable, Layout
from device_sdk.compiler import binary_cache, kernels
from device_sdk.compiler.constants import constant_of
from device_sdk.compiler.partitioning import Partition
from device_sdk.compiler.steps import Step
from device_sdk.ops.values import Value
from device_sdk.runtime import discovery
from device_sdk.runtime.device import Device
from device_sdk.runtime.tables import Compiler

_NO_VALUE = 2**32 - 1
#: Seconds after which a compilation that is still going on gets a progress bar.
PROGRESS_DELAY = 0.5

# An executable lives as long as a program uses it. Equal layers of a model share one.
_executables: weakref.WeakValueDictionary[Any, Executable] = weakref.WeakValueDictionary()


class _Node(NamedTuple):
    op: str
    version: int
    operands: tuple[Any, ...]
    attributes: tuple[Any, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Records(NamedTuple):
    """A partition with no reference to a program's slots."""

    nodes: tuple[_Node, ...]
    operands: tuple[Any, ...]  # the inputs, then the outputs
    input_count: int
    outputs: tuple[int, ...]
    aliases: tuple[int, ...]


def records_of(device: Device, partition: Partition) -> Records:
    view = partition.aliases.view
    given = {key: number for number, key in enumerate(partition.inputs)}
    made: dict[int, tuple[int, Value]] = {}  # by slot
    count = len(given)
    nodes = []
    for step in partition.nodes:
        assert step.op is not None
        numbers, operands = [], []
        for x in step.inputs:
            number, maker = made.get(view(x)[0], (None, x)) if x else (_NO_VALUE, None)
            numbers.append(given[view(x)] if x and number is None else number or 0)
            operands.append(x and maker and (*kernels.operand(device, x), x.offset - maker.offset))
        outputs = tuple(range(count, count + len(step.outputs)))
        count += len(outputs)
        made.update({view(x)[0]: (n, x) for n, x in zip(outputs, step.outputs, strict=True)})
        operands += [(*kernels.operand(device, x), 0) for x in step.outputs]
        attributes = kernels.typed_attributes(step.op, step.attributes)
        name, version = step.op.qualified_name, step.op.version
        nodes.append(_Node(name, version, tuple(operands), attributes, tuple(numbers), outputs))
    boundary = (*partition.inputs.values(), *partition.outputs.values())
    return Records(
        tuple(nodes),
        tuple(kernels.operand(device, x) for x in boundary),
        len(given),
        tuple(made[key[0]][0] for key in partition.outputs),
        tuple(given.get(key, _NO_VALUE) for key in partition.outputs),
    )


def compile_partition(
    device: Device, compiler: Compiler, partition: Partition, constants: Mapping[int, Array]
) -> Step | str:
    """The step that runs a partition, or the reason why the compiler declined it.

    `constants` has the slots that will hold the same frozen array at every launch.
    """
    inputs = list(partition.inputs.values())
    step = partition.as_step()
    records = records_of(device, partition)
    fixed = [
        (constants[x.slot], x) if x.slot in constants and x.layout.size else None for x in inputs
    ]
    ids = tuple(
        constant_of(pair[0]).id_of(pair[1].layout, pair[0]._offset + pair[1].offset) if pair else 0
        for pair in fixed
    )
    key = (device, records, repr([node.attributes for node in records.nodes]), ids)
    executable = _executables.get(key)
    if executable is None:
        operands: list[Any] = [
            (*operand, pair[1].offset, pair[0]) if pair else operand
            for operand, pair in zip(records.operands, fixed, strict=False)
        ]
        operands += records.operands[len(operands) :]
        executable = Executable(status.label_of(step.name), len(inputs), tuple(operands), ())
        compilation = _compilation(device, executable, records, ids)
        executable.checks_indices = any(
            node.op and kernels.checks_indices(compiler, node.op) for node in partition.nodes
        )
        for array, _ in filter(None, fixed):
            array._await()  # the compiler may read it
        name = _binary_name(device, records, fixed) if compiler.loads else ""
        binary = binary_cache.read(device._plugin.name, name) if name else None
        loaded = binary is not None and compilation.run(binary) is None
        if not loaded:
            title = f"{device}: compiling {len(records.nodes)} nodes"
            if (reason := run(compilation, title)) is not None:
                return kernels.quoted(reason)
            if name and (binary := compilation.binary):
                binary_cache.write(device._plugin.name, name, binary)
        if os.environ.get("DEVICE_SDK_LOG") == "debug":
            how = "loaded from the cache" if loaded else "compiled"
            print(f"{device}: {step.name} was {how}", file=sys.stderr)
        _executables[key] = executable
    return step._replace(action=executable)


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
    return Compilation(device, call, nodes, count, *lists)


def _plain(item: Any) -> Any:
    if isinstance(item, Layout):
        return item.dtype.name, item.shape, item.strides
    return [_plain(x) for x in item] if isinstance(item, tuple) else item


def _binary_name(
    device: Device, records: Records, fixed: Sequence[tuple[Array, Value] | None]
) -> str:
    plugin, info = device._plugin, device.info
    contents = [x and (constant_of(x[0]).digest, x[0]._offset + x[1].offset) for x in fixed]
    versions = (device_sdk.__version__, plugin.version, info.name, info.driver_version)
    code = discovery.code_stamps.get(plugin.table_address)
    key = (versions, code, sorted(device.options.items()), _plain(records), contents)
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
