"""custom_cpu under the name acme, with whichever op table a test writes."""

from device_sdk.abi import ffi
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin


class Vendor:
    """Each op or pattern is a dict of its struct's fields, or None for a NULL slot."""

    def __init__(self, ops=(), patterns=(), **table):
        self._kept = []
        defaults = {"version": 1, "dtypes": "float32"}
        fields = {
            "op_count": len(ops),
            "ops": self._list("dsdk_op", [op and defaults | op for op in ops]),
            "pattern_count": len(patterns),
            "patterns": self._list("dsdk_pattern", patterns),
        }
        extension = self._struct("dsdk_op_table", fields | table)
        base = ffi.cast("dsdk_core_table *", registry.find("custom_cpu").require().table_address)

        @ffi.callback("const void *(dsdk_plugin *, const char *, uint32_t)")
        def get_extension(plugin, name, version):
            own = ffi.string(name) == b"dsdk.op"
            return extension if own else base.get_extension(plugin, name, version)

        core = ffi.new("dsdk_core_table *", base[0])
        core.name, core.get_extension = self._field("acme"), get_extension
        self._kept += [core, get_extension]
        self.plugin = Plugin(int(ffi.cast("uintptr_t", core))).create({})
        self.plugin.vendor = self  # the tables live as long as the plugin

    def _field(self, value):
        if isinstance(value, str | bytes):
            value = ffi.new("char[]", value if isinstance(value, bytes) else value.encode())
        self._kept.append(value)
        return value

    def _struct(self, kind, fields):
        """Followed by bytes that a newer header might give a meaning."""
        memory = self._field(ffi.new("uint64_t[]", [2**64 - 1] * 32))
        values = {"size": ffi.sizeof(kind)} | {k: self._field(v) for k, v in fields.items()}
        ffi.memmove(memory, ffi.new(f"{kind} *", values), ffi.sizeof(kind))
        return ffi.cast(f"{kind} *", memory)

    def _list(self, kind, entries):
        pointers = [ffi.NULL if x is None else self._struct(kind, x) for x in entries]
        return self._field(ffi.new(f"{kind} *[]", pointers))


def op(name, signature, decomposition, **fields):
    return {"name": f"acme.{name}", "signature": signature, "decomposition": decomposition} | fields
