"""The ABI as cffi sees it, derived from the header."""

import re
from pathlib import Path
from typing import Any

import cffi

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
