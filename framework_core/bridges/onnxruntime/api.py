"""ONNX Runtime's C API and the provider's library, as cffi sees them."""

import functools
import re
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import cffi

from device_sdk.host import Error

HEADERS = [Path(__file__).with_name("native") / name for name in ("api.h", "provider.h")]
#: In an editable install, what is built does not lie beside the sources.
LIBRARY = str(
    distribution("device-sdk").locate_file(
        "framework_core/bridges/onnxruntime/libdevice_sdk_provider.so"
    )
)

ffi: Any = cffi.FFI()
for _header in HEADERS:
    ffi.cdef(re.sub(r"^#(?!define \w+ \d).*", "", _header.read_text(), flags=re.MULTILINE))
#: The library's functions, and the constants of both headers.
lib: Any = ffi.dlopen(LIBRARY)


class OrtError(Error, RuntimeError):
    """A call into ONNX Runtime has failed."""


def text(pointer: Any) -> str:
    return ffi.string(pointer).decode(errors="backslashreplace") if pointer else ""


def strings(items: list[bytes]) -> list[Any]:
    """For an argument that is an array of C strings."""
    return [ffi.new("char[]", item) for item in items]


class Api:
    """The tables of one copy of ONNX Runtime. A function that returns a status raises instead."""

    def __init__(self, table: Any) -> None:
        self.table, self._tables = table, (table, table.GetEpApi(), table.GetModelEditorApi())

    def check(self, status: Any) -> None:
        if status:
            message = text(self.table.GetErrorMessage(status))
            self.table.ReleaseStatus(status)
            raise OrtError(message)

    def _slot(self, name: str) -> Any:
        return next(getattr(table, name) for table in self._tables if hasattr(table, name))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        slot = self._slot(name)
        has_status = ffi.typeof(slot).result is ffi.typeof("OrtStatus *")
        function = (lambda *arguments: self.check(slot(*arguments))) if has_status else slot
        setattr(self, name, function)
        return function

    @functools.cache  # noqa: B019 - there is one Api for each copy of ONNX Runtime
    def _parameters(self, name: str) -> Any:
        return ffi.typeof(self._slot(name)).args

    def get(self, name: str, *arguments: Any) -> Any:
        """What a function writes to its last parameter."""
        result = ffi.new(self._parameters(name)[-1])
        getattr(self, name)(*arguments, result)
        return result[0]

    def text(self, name: str, owner: Any) -> str:
        return text(self.get(name, owner))

    def items(self, name: str, owner: Any) -> list[Any]:
        """What a function such as Graph_GetNodes lists, which Graph_GetNumNodes counts."""
        if not (count := self.get(name.replace("_Get", "_GetNum"), owner)):
            return []
        found = ffi.new(ffi.getctype(self._parameters(name)[1].item, "[]"), count)
        getattr(self, name)(owner, found, count)
        return list(found)

    def entries(self, options: Any) -> dict[str, str]:
        """The configuration entries of a session's options."""
        pairs = self.get("GetSessionOptionsConfigEntries", options)
        keys, values, count = ffi.new("char ***"), ffi.new("char ***"), ffi.new("size_t *")
        self.GetKeyValuePairs(pairs, keys, values, count)
        found = {text(keys[0][i]): text(values[0][i]) for i in range(count[0])}
        self.ReleaseKeyValuePairs(pairs)
        return found


api_of = functools.cache(Api)
