"""Builds programs, through the cache."""

import contextlib
import hashlib
import os
import warnings

import numpy as np
import pyopencl as cl

from device_sdk import DeviceError
from device_sdk_opencl_gpu.runtime import limits
from device_sdk_opencl_gpu.runtime.cache import Cache

_OPTIONS = "-cl-std=CL1.2 -w"
_DIGEST = hashlib.sha256().digest_size


def build(
    context: cl.Context, source: str, cache: Cache, offered: bytes = b""
) -> tuple[dict[str, cl.Kernel], bytes]:
    """The program's kernels by name, and a binary that may be `offered` to a later build.

    Each kernel takes pairs of a buffer and a ulong, then one buffer.
    """
    key = "\n".join([_OPTIONS, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source])
    digest = hashlib.sha256(key.encode()).digest()
    known = offered[_DIGEST:] if offered.startswith(digest) else cache.read("programs", key)
    limits.require_room()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
        program, binary = _program(context, source, known)
        kernels = program.all_kernels()
    if binary is not known:
        cache.write("programs", key, binary)
    for kernel in kernels:
        # Without this, pyopencl takes ten times as long to pass a number.
        kernel.set_scalar_arg_dtypes([None, np.uint64] * (kernel.num_args // 2) + [None])
    return {kernel.function_name: kernel for kernel in kernels}, digest + binary


def have_one_source(binary: bytes, other: bytes) -> bool:
    return binary[:_DIGEST] == other[:_DIGEST]


def _program(context: cl.Context, source: str, binary: bytes | None) -> tuple[cl.Program, bytes]:
    if binary:
        with contextlib.suppress(cl.Error):  # the driver no longer takes it
            program = cl.Program(context, context.devices, [binary])
            program.build(_OPTIONS)
            return program, binary
    program = cl.Program(context, source)
    try:
        # False turns off pyopencl's own cache, which would keep a second copy.
        program.build(_OPTIONS, cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        raise DeviceError(f"the OpenCL compiler failed. Its log follows.\n{error}") from None
    return program, bytes(program.binaries[0])
