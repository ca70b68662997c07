"""The replay file: a zip of `replay.json`, and of `inputs/N` with the bytes that input N spans."""

import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from device_sdk import dtypes, files, formats
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import HostArray
from device_sdk.errors import Error, InvalidArgumentError
from device_sdk.ops.definition import OpDef
from device_sdk.verify.subgraph import MAX_ALIGNMENT, Input, Node, Output, Read, Subgraph

T = TypeVar("T")
FORMAT, VERSION = "device-sdk replay", 1
#: Of all values together, each counted densely or by its span; and of `replay.json`.
MAX_BYTES, MAX_TEXT = 4 << 30, 32 << 20
_MANIFEST = "replay.json"
_DTYPES = {str(dtype): dtype for dtype in dtypes.ALL}


def _check_size(layouts: Sequence[Layout]) -> None:
    total = sum(max(x.high - x.low, x.size * x.dtype.itemsize) for x in layouts)
    if total > MAX_BYTES:
        raise InvalidArgumentError(
            f"its values take {total / 2**30:.3g} GiB, and a replay's limit is {MAX_BYTES >> 30}"
        )


def _described(layout: Layout) -> dict[str, Any]:
    return {"dtype": str(layout.dtype), "shape": layout.shape, "strides": layout.strides}


def _manifest(calls: Subgraph) -> dict[str, Any]:
    def node(x: Node) -> dict[str, Any]:
        # As text, a float may be NaN or infinite.
        attributes = {
            name: str(x.attributes[name]) if kind == "float" else x.attributes[name]
            for name, kind in x.op.attributes.items()
        }
        return {
            "op": x.op.qualified_name,
            "version": x.op.version,
            "origin": x.origin,
            "attributes": attributes,
            "inputs": [r and r._asdict() | {"layout": _described(r.layout)} for r in x.inputs],
            "outputs": [_described(layout) for layout in x.outputs],
        }

    return {
        "format": FORMAT,
        "version": VERSION,
        "compiled": calls.compiled,
        "inputs": [x._asdict() | {"layout": _described(x.layout)} for x in calls.inputs],
        "nodes": [node(x) for x in calls.nodes],
        "outputs": [x._asdict() for x in calls.outputs],
    }


def claim_path(folder: Path, op: str) -> Path:
    """Creates an empty file under a name that was free. It is private: it may hold weights."""
    stem = re.sub(r"\W+", "-", op).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}.replay"
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
            return path
    raise AssertionError


def save(path: str | os.PathLike[str], calls: Subgraph, operands: Sequence[HostArray]) -> None:
    """Writes the calls and their inputs' values. It replaces `path` atomically."""
    _check_size(calls.layouts)
    text = json.dumps(_manifest(calls), default=int)
    if len(text) > MAX_TEXT:
        raise InvalidArgumentError(f"{len(calls.nodes)} calls are too many for a replay")
    with files.replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, text, zipfile.ZIP_DEFLATED)
        for number, (x, values) in enumerate(zip(calls.inputs, operands, strict=True)):
            span = np.zeros(x.layout.high - x.layout.low, np.uint8)
            views.host_view(span, x.layout, -x.layout.low)[...] = values
            archive.writestr(f"inputs/{number}", span.tobytes())


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgumentError(message)


def _field(entry: Any, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise InvalidArgumentError(f"{key!r} is missing, or is no {kind.__name__}")
    return value


def _integers(entry: Any, key: str) -> tuple[int, ...]:
    values = _field(entry, key, list)
    _require(all(type(n) is int and abs(n) < 2**63 for n in values), f"{key!r} is not integers")
    return tuple(values)


def _layout(entry: Any) -> Layout:
    name = _field(entry, "dtype", str)
    shape, strides = _integers(entry, "shape"), _integers(entry, "strides")
    _require(name in _DTYPES, f"there is no dtype {name!r:.40}")
    _require(len(shape) == len(strides), "a shape and its strides differ in length")
    return Layout(_DTYPES[name], shape, strides)


def _alignment(entry: Any, layout: Layout) -> int:
    alignment = _field(entry, "alignment", int)
    possible = alignment.bit_count() == 1 and layout.dtype.itemsize <= alignment <= MAX_ALIGNMENT
    _require(possible or (alignment == 0 == layout.low), f"the alignment {alignment} is impossible")
    return alignment


def _input(entry: Any) -> Input:
    layout = _layout(_field(entry, "layout", dict))
    constant, scalar = _field(entry, "constant", bool), _field(entry, "scalar", bool)
    _require(not scalar or layout.high == layout.dtype.itemsize, "a scalar is not one element")
    return Input(layout, _alignment(entry, layout), constant, scalar)


def _read(entry: Any, layouts: Sequence[Layout], input_count: int) -> Read:
    value, offset = _field(entry, "value", int), _field(entry, "offset", int)
    _require(0 <= value < len(layouts), f"the value {value} is read before it is defined")
    layout, stored = _layout(_field(entry, "layout", dict)), layouts[value]
    inside = stored.low <= offset + layout.low and offset + layout.high <= stored.high
    viewable = value >= input_count and layout.dtype == stored.dtype
    _require(
        (layout, offset) == (stored, 0)
        or (viewable and (inside or not layout.size) and not offset % layout.dtype.itemsize),
        f"the value {value} is read through an impossible view",
    )
    return Read(value, layout, offset)


def _attribute(entry: Any, name: str, kind: str) -> Any:
    if kind == "ints":
        return _integers(entry, name)
    if kind == "int":
        return _integers({name: [entry.get(name)]}, name)[0]
    text = _field(entry, name, str)
    return float(text) if kind == "float" else text


def _node(
    entry: Any, layouts: Sequence[Layout], input_count: int, find: Callable[[str], OpDef]
) -> Node:
    op = find(_field(entry, "op", str).removeprefix("dsdk."))
    version = _field(entry, "version", int)
    _require(version == op.version, f"{op.name} has version {op.version}, not {version}")
    given = _field(entry, "attributes", dict)
    _require(given.keys() <= op.attributes.keys(), f"{op.name} has other attributes")
    attributes = {name: _attribute(given, name, kind) for name, kind in op.attributes.items()}
    reads = [
        None if x is None else _read(x, layouts, input_count) for x in _field(entry, "inputs", list)
    ]
    outputs = tuple(map(_layout, _field(entry, "outputs", list)))
    _require(
        (len(reads), len(outputs)) == (len(op.inputs), len(op.outputs))
        and all(x or spec.optional for x, spec in zip(reads, op.inputs, strict=True)),
        f"{op.name} has other operands",
    )
    _require(not any(map(views.may_overlap_itself, outputs)), "an output repeats elements")
    return Node(op, attributes, tuple(reads), outputs, _field(entry, "origin", str))


def _check_call(node: Node) -> None:
    """A call that no host would make must not be taken for the plugin's fault.

    The op's rule, given a kernel's operands, leaves them as they are. It computes nothing.
    """
    given = {"keepdims": True, "dtype": node.outputs[0].dtype, **node.attributes}
    keywords = {key: x for key, x in given.items() if key in node.op.keywords}
    ruled = node.op.signature(node.signature.inputs, keywords)

    def types(layouts: Sequence[Layout | None]) -> list[Any]:
        return [(x.dtype, x.shape) for x in layouts if x]

    _require(types(ruled.inputs) == types(node.signature.inputs), f"{node} has other operands")
    _require(types(ruled.outputs) == types(node.outputs), f"{node} has results of other shapes")
    for name, value in node.attributes.items():
        same = ruled.attributes[name] == value or isinstance(value, float)  # which may be NaN
        _require(same, f"{node} cannot have {name}={value!r:.80}")


def _graph(manifest: Any, find: Callable[[str], OpDef]) -> Subgraph:
    _require(isinstance(manifest, dict) and manifest.get("format") == FORMAT, "it is no replay")
    formats.check_version(manifest.get("version"), VERSION)
    inputs = tuple(map(_input, _field(manifest, "inputs", list)))
    layouts, nodes, outputs = [x.layout for x in inputs], [], []
    for entry in _field(manifest, "nodes", list):
        nodes.append(_node(entry, layouts, len(inputs), find))
        layouts += nodes[-1].outputs
    _check_size(layouts)
    for entry in _field(manifest, "outputs", list):
        value = _field(entry, "value", int)
        _require(len(inputs) <= value < len(layouts), f"no node makes the output {value}")
        alias = None if entry.get("alias") is None else _field(entry, "alias", int)
        twin = inputs[alias] if alias is not None and 0 <= alias < len(inputs) else None
        fits = twin and twin.layout == layouts[value] and not (twin.scalar or twin.constant)
        _require(alias is None or fits, f"the output {value} cannot be the input {alias}")
        outputs.append(Output(value, _alignment(entry, layouts[value]), alias))
    _require(len({x.value for x in outputs}) == len(outputs) > 0, "its outputs are none, or repeat")
    for node in nodes:
        _check_size([x.layout for x in node.inputs if x])
        _check_call(node)
    return Subgraph(inputs, tuple(nodes), tuple(outputs), _field(manifest, "compiled", bool))


def _member(archive: zipfile.ZipFile, name: str, sizes: range) -> bytes:
    try:
        size = archive.getinfo(name).file_size
    except KeyError:
        raise InvalidArgumentError(f"it is no replay, or is damaged: it has no {name}") from None
    wanted = f"at most {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    _require(size in sizes, f"{name} has {size} bytes, and must have {wanted}")
    with archive.open(name) as member:
        data = member.read(size + 1)
    _require(len(data) == size, f"{name} is cut short")
    return data


def load(
    path: str | os.PathLike[str], find: Callable[[str], OpDef]
) -> tuple[Subgraph, list[HostArray]]:
    """The calls and their inputs' values. `find` gives the op of a name, as `Plugin.op` does."""
    try:
        with Path(path).open("rb") as file, formats.open_zip(file) as archive:
            calls = _graph(json.loads(_member(archive, _MANIFEST, range(MAX_TEXT + 1))), find)
            inputs = []
            for number, x in enumerate(calls.inputs):
                size = x.layout.high - x.layout.low
                data = _member(archive, f"inputs/{number}", range(size, size + 1))
                span = np.frombuffer(bytearray(data), np.uint8)
                inputs.append(views.host_view(span, x.layout, -x.layout.low))
            return calls, inputs
    except Error as error:
        reason = str(error)
    except OSError as error:
        reason = error.strerror or f"it is damaged: {error}"
    except formats.ZIP_DAMAGE as error:
        reason = f"it is no replay, or is damaged: {error}"
    raise InvalidArgumentError(f"{os.fspath(path)}: {reason}")
