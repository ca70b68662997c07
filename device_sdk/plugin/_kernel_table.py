"""Serves `Kernel` objects as a dsdk_kernel_table."""

from typing import Any

from device_sdk.abi import ffi
from device_sdk.plugin import _executables
from device_sdk.plugin._callbacks import Arena
from device_sdk.plugin._calls import read_call
from device_sdk.plugin._kernels import Executable, Kernel
from device_sdk.plugin._objects import OK, accepted, checked, devices, listed


def table(declared: object, arena: Arena) -> Any:
    kernels = listed(declared, Kernel, "kernels")
    if not kernels:
        return None

    def prepare(device: Any, call: Any, prepared: Any, sink: Any) -> int:
        kernel = kernels[int(ffi.cast("uintptr_t", call.kernel_data))]
        described = read_call(call, kernel.op, kernel.op_version)
        executable = checked(kernel.prepare(devices[device], described), Executable, "prepare")
        _executables.add(executable, _executables.reads_of(described), prepared)
        return OK

    shared = arena.struct("dsdk_kernel", prepare, _executables.launch, _executables.release)
    entries = []
    for position, kernel in enumerate(kernels):
        entry = arena.keep(ffi.new("dsdk_kernel *", shared[0]))
        arena.assign(entry, op=kernel.op, op_version=kernel.op_version, alignment=kernel.alignment)
        entry.accepts = accepted(kernel.accepts, kernel.op)
        entry.data = ffi.cast("void *", position)
        entries.append(entry)
    return arena.struct("dsdk_kernel_table", kernel_count=len(entries), kernels=entries)
