"""Devices that differ in how they report a failure. Each adds and looks up float32 values."""

import functools
import tempfile
from pathlib import Path

from device_sdk import OutOfRangeError
from device_sdk.plugin import Accepts, Executable, Kernel
from device_sdk.runtime.discovery import Source, registry
from device_sdk.runtime.plugin import Plugin
from support import building, frozen, interpreter

#: The first two list their failures. The next two keep to ABI 1.0, and `halting` takes its leave
#: to run nothing behind a failure. The last has no streams.
KINDS = ("custom_cpu", "opencl_gpu", "frozen", "halting", "synchronous")
_HALTS = {
    "failure outcome = {t->function ? t->function": (
        "failure outcome = {t->function && !halted ? t->function"
    ),
    "if (!(stream->first = t->next))": (
        "bool halted = stream->failed.status; if (!(stream->first = t->next))"
    ),
}
_folder = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def library(kind):
    folder = Path(_folder().name)
    if kind == "frozen":
        return frozen.build(folder)
    return building.build_specimen(folder / kind, _HALTS)


def _checking_take(device, call):
    unchecked = interpreter.prepare(device, call).launch

    def launch(on):
        try:
            unchecked(on)
        except IndexError as error:
            raise OutOfRangeError(f"an index is out of range: {error}") from None

    return Executable(launch)


def create(kind):
    """A device of a plugin of its own, which the caller closes."""
    if kind == "synchronous":
        accepts = interpreter.ANYTHING | Accepts.BAD_INDICES
        take = Kernel("dsdk.take", _checking_take, accepts=accepts)
        return interpreter.create(kernels=["add", "copy", take])
    source = registry.find(kind) if kind in KINDS[:2] else Source.of_file(library(kind))
    return Plugin(source.require().table_address).create({}).device()
