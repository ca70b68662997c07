"""Stands between the host and a plugin: it watches every call, and can change or fail one."""

import threading
from collections import Counter

from device_sdk.abi import EXTENSIONS, C, ffi
from device_sdk.runtime.plugin import Plugin

TABLES = {name: f"dsdk_{word.lower()}_table" for word, (name, _) in EXTENSIONS.items()}
#: What makes an executable, and the position of its dsdk_prepared.
PREPARERS = {"prepare": 2, "compile": 3, "load": 4}
MAKERS = {
    "create_plugin": "destroy_plugin",
    "open_device": "close_device",
    "allocate": "deallocate",
    "allocate_pinned": "deallocate_pinned",
    "create_stream": "destroy_stream",
    "record_event": "destroy_event",
    "prepare": "release",
}
_for_ever = []


class Spy:
    """`hook(slot, arguments, proceed)` replaces each call. `edit(table)` changes each table."""

    def __init__(self, table_address, *, without=(), edit=lambda table: None, hook=None):
        _for_ever.append(self)
        self.hook = hook
        self.calls = []
        self.threads = set()
        self.most_at_once = 0
        self._inside = 0
        self._live = Counter()
        self._without, self._edit = without, edit
        self._kept = []
        self.core = self._copy("dsdk_core_table", ffi.cast("void *", table_address))
        self.address = int(ffi.cast("uintptr_t", self.core))

    def create(self, **options):
        self.plugin = Plugin(self.address).create(options)
        return self.plugin

    @property
    def live(self):
        """How many of each kind of object the plugin has made, and not yet destroyed."""
        return {slot: count for slot, count in self._live.items() if count}

    def _copy(self, kind, source):
        storage = ffi.new("char[]", ffi.sizeof(kind) + 64)
        self._kept.append(storage)
        table = ffi.cast(f"{kind} *", storage)
        ffi.memmove(table, source, ffi.sizeof(kind))
        for name, field in ffi.typeof(kind).fields:
            if field.type.kind == "function" and getattr(table, name):
                wrapper = ffi.callback(field.type, self._wrap(name, getattr(table, name)))
                self._kept.append(wrapper)
                setattr(table, name, ffi.NULL if name in self._without else wrapper)
        if kind == "dsdk_kernel_table":
            kernels = [table.kernels[i] for i in range(table.kernel_count)]
            wanted = [k for k in kernels if ffi.string(k.op).decode() not in self._without]
            self._kept.append(listed := ffi.new("dsdk_kernel *[]", len(wanted)))
            listed[0 : len(wanted)] = [self._copy("dsdk_kernel", kernel) for kernel in wanted]
            table.kernels, table.kernel_count = listed, len(wanted)
        self._edit(table)
        return table

    def _wrap(self, slot, real):
        def proceed(*arguments):
            result = real(*arguments)
            if slot in PREPARERS and result == C.DSDK_OK:
                self._live["prepare"] += bool(arguments[PREPARERS[slot]].executable)
            elif slot in MAKERS and result == C.DSDK_OK:
                self._live[slot] += 1
            for maker, destroyer in MAKERS.items():
                self._live[maker] -= slot == destroyer
            if slot == "get_extension" and result:
                name = ffi.string(arguments[1])
                hidden = name.decode() in self._without
                return ffi.NULL if hidden else self._copy(TABLES[name], result)
            return result

        def call(*arguments):
            self.calls.append(slot)
            self.threads.add(threading.get_ident())
            self._inside += 1
            self.most_at_once = max(self.most_at_once, self._inside)
            try:
                if self.hook is None:
                    return proceed(*arguments)
                return self.hook(slot, arguments, lambda: proceed(*arguments))
            finally:
                self._inside -= 1

        return call


def fail(arguments, status, text="injected"):
    """Writes to a call's sink, which is its last argument."""
    ffi.memmove(arguments[-1].text, text.encode() + b"\0", len(text.encode()) + 1)
    return status


def is_a(table, kind):
    return ffi.typeof(table) is ffi.typeof(f"{kind} *")
