"""A plugin whose tables have wrong sizes, null slots or odd numbers works, or is clearly refused.

The functions are the frozen plugin's. Each struct ends at an unreadable page, where its size says.
"""

import ctypes
import mmap
import os

import pytest
from support import SAMPLED, frozen, fuzzing

import device_sdk as sdk
from device_sdk import _native, profiler
from device_sdk.abi import EXTENSIONS, ffi
from device_sdk.runtime.collectives import Communicator, create_unique_id
from device_sdk.runtime.plugin import Plugin

TABLES = {name: f"dsdk_{word.lower()}_table" for word, (name, _) in EXTENSIONS.items()}
LISTS = {"options": "option_count", "kernels": "kernel_count", "ops": "op_count"}
LISTS["patterns"] = "pattern_count"
KINDS = (
    *TABLES.values(),
    *("dsdk_core_table", "dsdk_option_spec", "dsdk_device_info"),
    *("dsdk_kernel", "dsdk_op", "dsdk_pattern"),
)
TEXTS = (b"", b"\xff\xfe", b"A b", b"x" * 300, b"(" * 20_000)
_libc = ctypes.CDLL(None)


class Damage:
    """Copies a plugin's tables, and spoils structs of the chosen kinds."""

    def __init__(self, rng):
        self.rng, self.kept, self.tables = rng, [], {}
        self.kinds = rng.sample(KINDS, rng.choice([1, 1, 2]))

    def keep(self, value):
        self.kept.append(value)
        return value

    def core(self, address):
        sound = ffi.cast("dsdk_core_table *", address)

        def get_extension(plugin, name, version):
            if (key := ffi.string(name)) not in self.tables:
                table = ffi.cast(f"{TABLES[key]} *", sound.get_extension(plugin, name, version))
                self.tables[key] = self.copy(table)
            return self.tables[key]

        def describe_device(plugin, index, info, sink):
            status = sound.describe_device(plugin, index, info, sink)
            if "info" not in self.tables:
                self.tables["info"] = self.copy(info)
            size = min(info.size, self.tables["info"].size)
            ffi.buffer(info)[4:] = bytes(info.size - 4)
            ffi.buffer(info)[4 : max(4, size)] = ffi.buffer(self.tables["info"], size)[4:]
            return status

        ours = ffi.new("dsdk_core_table *", sound[0])
        for function in (get_extension, describe_device):
            kind = ffi.typeof(getattr(sound, function.__name__))
            setattr(ours, function.__name__, self.keep(ffi.callback(kind, function)))
        return int(ffi.cast("uintptr_t", self.copy(ours)))

    def copy(self, sound):
        struct = ffi.new(ffi.typeof(sound), sound[0])
        kind = ffi.typeof(sound).item
        for name in filter(LISTS.__contains__, dict(kind.fields)):
            items = [self.copy(x) for x in getattr(sound, name)[0 : getattr(sound, LISTS[name])]]
            setattr(struct, name, self.keep(ffi.new(f"{ffi.typeof(items[0]).cname}[]", items)))
        is_listed = not kind.cname.endswith(("_table", "_info"))
        if kind.cname in self.kinds and (not is_listed or self.rng.random() < 0.6):
            self.spoil(struct, dict(kind.fields))
        return self.guarded(struct, ffi.sizeof(kind))

    def spoil(self, struct, fields):
        """Leaves out what no host can detect: a count past its list, and the plugin's own data."""
        rng = self.rng
        name = rng.choice([name for name in fields if name != "data"])
        kind = fields[name].type
        if name == "size" or rng.random() < 0.3:
            struct.size = rng.choice([rng.randrange(struct.size + 16), 0, 4, 2**16, 2**32 - 1])
        elif name in LISTS.values():
            setattr(struct, name, rng.choice([0, 1, 2**16 + 1, 2**31, 2**32 - 1]))
        elif name in LISTS and rng.random() < 0.5:
            getattr(struct, name)[0] = ffi.NULL
        elif kind.cname == "char *" and rng.random() < 0.5:
            setattr(struct, name, self.keep(ffi.new("char[]", rng.choice(TEXTS))))
        elif kind.kind == "array":
            ffi.memmove(getattr(struct, name), b"\xff" * kind.length, kind.length)
        elif kind.kind == "primitive":
            setattr(struct, name, rng.choice(fuzzing.EDGES) % 256 ** ffi.sizeof(kind))
        else:
            setattr(struct, name, ffi.NULL)

    def guarded(self, struct, whole):
        length = max(8, -(-min(struct.size, whole) // 8) * 8)
        pages = self.keep(ffi.from_buffer(mmap.mmap(-1, 2 * mmap.PAGESIZE)))
        guard = int(ffi.cast("uintptr_t", pages)) + mmap.PAGESIZE
        assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        placed = ffi.cast(ffi.typeof(struct), guard - length)
        ffi.memmove(placed, struct, length)
        return placed


def use_damaged(rng, folder):
    os.environ["DEVICE_SDK_CACHE_DIR"] = str(folder)
    damage = Damage(rng)
    plugin = Plugin(damage.core(_native.open_library(os.environ["FROZEN"])))
    try:
        device = plugin.create(dict.fromkeys(plugin.option_specs, "simulated")).device()
        with sdk.fallback("allow"), profiler.profile(device, capacity=100):
            frozen.exercise(device)
        plugin.patterns()
        Communicator(device, create_unique_id(device), 0, 2, timeout=5).close()
    except sdk.OutOfMemoryError as error:
        if "the largest allocation is" not in str(error):  # the device's limit, not the cap
            raise
        return "too small"
    finally:
        plugin.close()
    return None


@pytest.mark.parametrize(
    "seeds",
    [
        range(60),
        pytest.param(range(60, 260 if SAMPLED else 4000), marks=pytest.mark.heavy),
    ],
    ids=["few", "many"],
)
def test_damaged_tables_work_or_are_refused(library, seeds):
    counts = fuzzing.fuzz(use_damaged, seeds, env={"FROZEN": library})
    assert min(counts["result"], counts["PluginLoadError"]) > len(seeds) / 6, counts
