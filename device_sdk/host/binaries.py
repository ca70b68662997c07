"""Lets the binaries of a plugin's compiler travel in a framework's own files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from device_sdk.compiler import binary_cache, compilation, dispatch
from device_sdk.runtime.device import Device

__all__ = ["carrying", "fingerprint"]


@contextmanager
def carrying(binaries: dict[str, bytes], *, collect: bool = False) -> Iterator[None]:
    """Within the block, this thread loads a graph from `binaries` instead of compiling it.

    With `collect`, the binary of every graph that the block needs is added to them. A binary's name
    covers its graph, its constants and the device's `fingerprint`, so no other graph or device
    finds it. You must keep the bytes from damage yourself.
    """
    if collect:
        dispatch.clear_cache()  # a program that is planned already would ask for nothing
    token = binary_cache.carried.set(binary_cache.Carried(binaries, collect))
    try:
        yield
    finally:
        binary_cache.carried.reset(token)


def fingerprint(device: Device) -> dict[str, str]:
    """A digest of each thing that a binary depends on, under a name such as "driver"."""
    (sdk, version, model, driver), code, options = compilation.environment(device, portable=True)
    parts = {
        "release of the SDK": sdk,
        "build of the plugin": (version, code),
        "device model": model,
        "driver": driver,
        **{f"value of the option {key}": value for key, value in options},
    }
    return {name: hashlib.sha256(repr(x).encode()).hexdigest() for name, x in parts.items()}
