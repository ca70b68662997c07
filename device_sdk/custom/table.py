"""Reads a plugin's dsdk_op_table, whatever the sizes of its structs."""

import weakref
from typing import Any, NamedTuple, Protocol

from device_sdk.abi import EXTENSIONS, C, ffi, read_struct
from device_sdk.errors import InvalidArgumentError

#: The most ops and the most patterns of one plugin, and the most bytes in any of their strings.
MAX_ENTRIES, MAX_TEXT = 4096, 16_384


class Owner(Protocol):
    """The plugin that has the table."""

    name: str

    def _extension(self, name: str, version: int, /) -> int: ...


class Declared(NamedTuple):
    """A dsdk_op. An absent string is empty, and an absent function is false."""

    name: str
    version: int
    doc: str
    signature: str
    dtypes: str
    decomposition: str
    side_effects: bool
    ulps: int
    data: Any
    infer: Any
    reference: Any
    plugin: weakref.ref[Owner]


def address_in(plugin: Owner) -> int:
    name, version = EXTENSIONS["OP"]
    return plugin._extension(name.decode(), version)


def _entries(kind: str, pointers: Any, count: int) -> list[Any]:
    what = kind.removeprefix("dsdk_")
    if count > MAX_ENTRIES:
        raise InvalidArgumentError(f"it has {count} {what}s, and the limit is {MAX_ENTRIES}")
    for index in range(count):
        if not pointers or not pointers[index]:
            raise InvalidArgumentError(f"{what} {index} of {count} is NULL")
    return [read_struct(kind, pointers[index]) for index in range(count)]


def _text(entry: Any, field: str, owner: str) -> str:
    pointer = getattr(entry, field)
    raw: bytes = ffi.string(pointer, MAX_TEXT + 1) if pointer else b""
    if len(raw) > MAX_TEXT:
        raise InvalidArgumentError(f"{owner}: its {field} is longer than {MAX_TEXT} bytes")
    try:
        return raw.decode().strip()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{owner}: its {field} is not UTF-8") from None


def _op(index: int, op: Any, plugin: Owner) -> Declared:
    name = _text(op, "name", f"op {index}")
    if not name:
        raise InvalidArgumentError(f"op {index} has no name; its size is {op.size}")
    texts = [_text(op, field, name) for field in ("doc", "signature", "dtypes", "decomposition")]
    side_effects = bool(op.flags & C.DSDK_OP_SIDE_EFFECTS)
    functions = (op.data, op.infer, op.reference, weakref.ref(plugin))
    return Declared._make((name, op.version, *texts, side_effects, op.ulps, *functions))


def read(plugin: Owner) -> tuple[list[Declared], list[tuple[str, str]]]:
    """The ops, and each pattern's match and replacement."""
    address = address_in(plugin)
    if not address:
        return [], []
    table = read_struct("dsdk_op_table", ffi.cast("void *", address))
    if not table.size:
        raise InvalidArgumentError("it does not state its size")
    ops = _entries("dsdk_op", table.ops, table.op_count)
    patterns = _entries("dsdk_pattern", table.patterns, table.pattern_count)
    return [_op(index, op, plugin) for index, op in enumerate(ops)], [
        (_text(x, "match", f"pattern {index}"), _text(x, "replacement", f"pattern {index}"))
        for index, x in enumerate(patterns)
    ]
