"""Builds programs, through the cache."""

import contextlib
import os
import warnings

import numpy as np
import pyopencl as cl

from device_sdk import DeviceError
from device_sdk_opencl_gpu.runtime.cache import Cache

_OPTIONS = "-cl-std=CL1.2 -w"


def build(context: cl.Context, source: str, cache: Cache) -> dict[str, cl.Kernel]:
    """The program's kernels by name. Each takes pairs of a buffer and a ulong, then one buffer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
        kernels = _program(context, source, cache).all_kernels()
    for kernel in kernels:
        # Without this, pyopencl takes ten times as long to pass a number.
        kernel.set_scalar_arg_dtypes([None, np.uint64] * (kernel.num_args // 2) + [None])
    return {kernel.function_name: kernel for kernel in kernels}


def _program(context: cl.Context, source: str, cache: Cache) -> cl.Program:
    key = "\n".join([_OPTIONS, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source])
    if binary := cache.read("programs", key):
        with contextlib.suppress(cl.Error):  # the driver no longer takes it
            program = cl.Program(context, context.devices, [binary])
            program.build(_OPTIONS)
            return program
    program = cl.Program(context, source)
    try:
        # False turns off pyopencl's own cache, which would keep a second copy.
        program.build(_OPTIONS, cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        raise DeviceError(f"the OpenCL compiler failed. Its log follows.\n{error}") from None
    cache.write("programs", key, bytes(program.binaries[0]))
    return program
