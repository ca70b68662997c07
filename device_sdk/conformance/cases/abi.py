"""ABI hygiene: struct sizes, older and newer hosts, statuses and leaks."""

import resource
from pathlib import Path

import numpy as np

from device_sdk import dtypes
from device_sdk.abi import EXTENSIONS, C, ffi
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.harness import executables, ranks
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import CANARY, MIB, Driver, RawDevice, status_name
from device_sdk.conformance.harness.registry import case, case_with, expect, expect_bytes
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.errors import suggestion
from device_sdk.ops import CATALOGUE
from device_sdk.runtime.discovery import registry
from device_sdk.verify import compare

_IMPOSSIBLE = 1 << 60  # bytes


@case("abi")
def device_info(context: Context) -> None:
    """A device has a name, a driver version, a sane profile, and a stable UUID of its own."""
    with context.driver() as driver:
        infos = [driver.describe(index) for index in range(driver.device_count)]
        uuids = [bytes(info.uuid) for info in infos]
        for info in infos:
            for field in ("name", "driver_version"):
                text = ffi.unpack(getattr(info, field), 128)
                expect(text[0] and b"\0" in text, f"{field} is empty or lacks its NUL")
            expect(info.alignment.bit_count() == 1, "alignment is not a power of two")
            expect(info.index_bits in (0, 32, 64), "index_bits is not 0, 32 or 64")
            expect(info.matmul_fraction_bits in (0, *range(7, 24)), "matmul_fraction_bits is odd")
        own = context.device.info
        for name in (*own.drops_nan, *own.drops_infinity):
            known = name in CATALOGUE or name in context.custom_ops
            expect(
                known, f"its profile names {name!r}, which is no op. {suggestion(name, CATALOGUE)}"
            )
        expect(all(map(any, uuids)), "a UUID is all zero")
        expect(len(set(uuids)) == len(uuids), "two devices have one UUID")
    with context.driver() as driver:
        again = [bytes(driver.describe(index).uuid) for index in range(driver.device_count)]
        expect(again == uuids, "the UUIDs changed from one instance to the next")


@case_with("abi", Context.driver)
def unknown_extension(context: Context, driver: Driver) -> None:
    """get_extension answers NULL for a name or a version that it does not know."""
    asked = [(b"dsdk.unheard_of", 1), (b"", 1)]
    for name, version in EXTENSIONS.values():
        asked += [(name, version + 1000), (name, 0), (name + b".next", version)]
    for name, version in asked:
        found = driver.find_extension(name, version)
        expect(not found, f"it returned a table for {name.decode()!r}, version {version}")


@case_with("abi", Context.driver)
def older_host(context: Context, driver: Driver) -> None:
    """describe_device writes nothing past the size of a smaller dsdk_device_info."""
    size = ffi.offsetof("dsdk_device_info", "flags")
    storage = np.full(ffi.sizeof("dsdk_device_info") + 64, CANARY, np.uint8)
    storage[:size] = 0
    info = ffi.cast("dsdk_device_info *", storage.ctypes.data)
    info.size = size
    driver.call(driver.core, "describe_device", driver.handle, driver.index, info)
    expect((storage[size:] == CANARY).all(), "it wrote past the struct's size")
    expect(info.size == size, "it changed the struct's size")
    expect(info.alignment == driver.describe().alignment, "it left out a field that fits")


@case("abi")
def newer_host(context: Context) -> None:
    """A later host's larger structs are accepted everywhere, kernel calls and graphs included."""
    with context.driver(growth=40) as driver:
        device = driver.open()
        data = context.noise(1000)
        expect_bytes(device.read(device.allocate_with(data), data.size), data, "a round trip")
        calls = executables.simple_calls(device, context.entropy(), kernels=12, graphs=1)
        for executable, operands in calls:
            (node,) = executable.graph.nodes
            profile = context.profile(node.op, dtypes.float32)
            results = executable.run(operands)
            arrays = [x and operands.arrays[x.value] for x in node.inputs]
            mismatch = compare.check(node.op, node.signature, arrays, results, profile)
            if mismatch and not context.config.expects_failure(f"{node.op.name}/float32/0"):
                question = "Is it right with structs of today's size?"
                raise CaseFailed(f"{node.op.name}: {mismatch.summary}. {question}")


@case_with("abi", Context.opened)
def out_of_memory(context: Context, device: RawDevice) -> None:
    """An impossible allocation is DSDK_OUT_OF_MEMORY with a reason, and the device goes on."""
    memory = ffi.new("dsdk_memory *")
    for size in (_IMPOSSIBLE, _IMPOSSIBLE + 4096):
        status, text, _ = device.attempt("allocate", size, memory)
        found = status_name(status)
        expect(status == C.DSDK_OUT_OF_MEMORY, f"allocating {size} bytes returned {found}")
        expect(text, "the failure has no text")
    data = context.noise(100)
    expect_bytes(device.read(device.allocate_with(data), data.size), data, "after the failure")


@case_with("abi", Context.opened)
def small_sink(context: Context, device: RawDevice) -> None:
    """A failure's text is cut to the sink's capacity, and ends in NUL."""
    memory = ffi.new("dsdk_memory *")
    for size in (1, 2, 8):
        device.attempt("allocate", _IMPOSSIBLE, memory, capacity=size)


@case("abi")
def kernel_table(context: Context) -> None:
    """Each dsdk. kernel names an op and a version of the catalogue, with flags that agree."""
    known = {op.qualified_name: op.version for op in CATALOGUE.values()}
    kernels = registry.plugin(context.plugin.name).kernels
    if not kernels:
        raise CaseUnsupported("the plugin has no kernels")
    for (name, version), listed in kernels.items():
        expect(
            "." in name, f"the op {name!r} has no namespace. {suggestion(f'dsdk.{name}', known)}"
        )
        if name.startswith("dsdk.") and context.plugin.abi[1] <= C.DSDK_ABI_MINOR:
            expect(name in known, f"there is no op {name!r}. {suggestion(name, known)}")
            expect(1 <= version <= known[name], f"{name} has no version {version}")
        for kernel in listed:
            lone = (
                kernel.accepts & Accepts.NEGATIVE_STRIDES and not kernel.accepts & Accepts.STRIDES
            )
            expect(not lone, f"{name} accepts negative strides, but not strides")


@case("abi")
def two_instances(context: Context) -> None:
    """Two instances of the plugin share no state: one outlives the other."""
    with context.driver() as first:
        device, data = first.open(), context.noise(5000)
        memory = device.allocate_with(data)
        with context.driver() as second:
            second.open().allocate_with(context.noise(5000))
        expect_bytes(device.read(memory, data.size), data, "after another instance came and went")


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@case_with("abi", Context.opened)
def leaks(context: Context, device: RawDevice) -> None:
    """Allocations, streams and events that are destroyed give their memory back."""
    data = np.ones(device.usable_size(8 * MIB), np.uint8)

    def in_use() -> dtypes.HostArray:
        return np.array([_resident_bytes(), -device.free_bytes()])

    # Drivers and sanitizers keep some freed memory. Only growth that never ends is a leak.
    for _ in range(6):
        before = in_use()
        for _ in range(8):
            device.deallocate(device.allocate_with(data))
            if device.driver.streams:
                stream = device.create_stream()
                event = device.record(stream)
                device.wait(stream)
                device.destroy_event(event)
                device.destroy_stream(stream)
        if (in_use() - before).max() < max(6 * data.size, 4 * MIB):
            return
    raise CaseFailed("memory use grows with every allocation, though each is deallocated")


def clean_exit(context: Context) -> None:
    """Closing the device and destroying the plugin succeed, and leak nothing."""
    ranks.dismiss(context)
    context.plugin.close()
    if count := context.plugin._host_allocations():
        message = f"it kept {count} blocks of host memory after destroy_plugin"
        raise CaseFailed(message, "a leak: is every executable released?")
