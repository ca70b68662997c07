"""The ABI as cffi sees it, derived from the header."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, TypeVar

import cffi

T = TypeVar("T")
HEADER = Path(__file__).parent / "include" / "device_sdk.h"


def _declarations(header: str) -> str:
    """The header's types and integer constants, without its directives and inline helpers."""
    source = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    source = source[source.index("typedef") : source.index("#if defined(__GNUC__)")]
    types = re.sub(r"^#.*$", "", source, flags=re.MULTILINE)
    constants = re.findall(r"^#define DSDK_\w+ \d+", header, flags=re.MULTILINE)
    return "\n".join([*constants, types, "const dsdk_core_table *dsdk_plugin_entry(void);"])


_text = HEADER.read_text(encoding="utf-8")
ffi: Any = cffi.FFI()
ffi.cdef(_declarations(_text))

#: The header's integer constants, as attributes: `C.DSDK_OK`.
C: Any = ffi.dlopen(None)

#: Each extension's name and version, by the word in its macros: `EXTENSIONS["STREAM"]`.
EXTENSIONS: dict[str, tuple[bytes, int]] = {
    word: (name.encode(), getattr(C, f"DSDK_{word}_VERSION"))
    for word, name in re.findall(r'^#define DSDK_(\w+)_EXTENSION "(.*)"', _text, flags=re.MULTILINE)
}


def read_struct(kind: str, address: Any) -> Any:
    """As dsdk_read_struct: a plugin's struct at our size, in which absent fields are zero."""
    size = min(ffi.cast("uint32_t *", address)[0], ffi.sizeof(kind)) // 8 * 8
    copy = ffi.new(f"{kind} *")
    ffi.memmove(copy, address, size)
    copy.size = size
    return copy


@functools.cache
def _types(kind: str) -> tuple[Any, Any, int]:
    """An array of a C type, a pointer to it, and its size."""
    return ffi.typeof(f"{kind}[]"), ffi.typeof(f"{kind} *"), ffi.sizeof(kind)


class Arena:
    """Builds C data, and keeps it alive, which a pointer stored in other C data does not.

    With `growth`, every struct is that many bytes larger than this header's, as a later host's
    would be.
    """

    def __init__(self, growth: int = 0) -> None:
        self.growth = growth
        self._kept: list[Any] = []
        self._arrays: list[Any] = []

    def keep(self, value: T) -> T:
        self._kept.append(value)
        return value

    def array(self, kind: str, items: Any) -> Any:
        array = ffi.new(_types(kind)[0], items)
        self._arrays.append(array)
        return array

    def struct(self, kind: str, /, **fields: Any) -> Any:
        """A zeroed struct with its size set.

        The arena also owns the arrays that bytes and lists become, and functions' callbacks.
        """
        _, pointer_type, size = _types(kind)
        struct = ffi.cast(pointer_type, self.array("char", size + self.growth))
        struct.size = size + self.growth
        for name, value in fields.items():
            if type(value) is int:
                pass
            elif isinstance(value, bytes):
                value = self.array("char", value)
            elif isinstance(value, list):
                value = self.array(ffi.typeof(getattr(struct, name)).item.cname, value)
            elif isinstance(value, FunctionType | MethodType):
                value = self.keep(ffi.callback(ffi.typeof(getattr(struct, name)), value))
            setattr(struct, name, value)
        return struct

    def _attribute(self, name: str, kind: str, value: Any) -> Any:
        fields = {f"{kind}_value": value.encode() if kind == "string" else value}
        if kind == "ints":
            fields = {"ints": list(value), "int_count": len(value)}
        code = getattr(C, f"DSDK_ATTRIBUTE_{kind.upper()}")
        return self.struct("dsdk_attribute", name=name.encode(), type=code, **fields)

    def call_of(
        self, inputs: list[Any], outputs: list[Any], attributes: Iterable[tuple[str, str, Any]] = ()
    ) -> Any:
        """A dsdk_call of these dsdk_tensors. An attribute is a name, a kind and a value."""
        typed = [self._attribute(*each) for each in attributes]
        ends = {"inputs": [*inputs, ffi.NULL], "outputs": [*outputs, ffi.NULL]}
        call = self.struct("dsdk_call", **ends, attributes=typed, attribute_count=len(typed))
        call.input_count, call.output_count = len(inputs), len(outputs)
        return call
