"""Builds programs, through the cache."""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path
from typing import cast

import numpy as np
import pyopencl as cl

from device_sdk import DeviceError
from device_sdk_opencl_gpu.runtime import limits
from device_sdk_opencl_gpu.runtime.cache import Cache
from device_sdk_opencl_gpu.runtime.profile import rounds_correctly

_DIGEST = hashlib.sha256().digest_size


def build(
    context: cl.Context, source: str, cache: Cache, offered: bytes = b""
) -> tuple[dict[str, cl.Kernel], bytes]:
    """The program's kernels by name, and a binary that may be `offered` to a later build.

    Each kernel takes pairs of a buffer and a ulong, then one buffer.
    """
    key = "\n".join([_options(context), os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source])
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


def largest_group(context: cl.Context, kernel: cl.Kernel) -> int:
    """The work-group that the kernel may have, as a power of two."""
    query = cl.kernel_work_group_info.WORK_GROUP_SIZE
    size = cast(int, kernel.get_work_group_info(query, context.devices[0]))
    return 1 << size.bit_length() - 1


def group_limit(context: cl.Context, cache: Cache) -> int:
    """That of a tiny kernel. Some drivers allow no kernel what they state for the device."""
    source = f"#define SALT 0\n{Path(__file__).with_name('probe.cl').read_text('utf-8')}"
    return largest_group(context, build(context, source, cache)[0]["probe"])


def _options(context: cl.Context) -> str:
    rounding = " -cl-fp32-correctly-rounded-divide-sqrt" * rounds_correctly(context.devices[0])
    return f"-cl-std=CL1.2 -w{rounding}"


def _program(context: cl.Context, source: str, binary: bytes | None) -> tuple[cl.Program, bytes]:
    if binary:
        with contextlib.suppress(cl.Error):  # the driver no longer takes it
            program = cl.Program(context, context.devices, [binary])
            program.build(_options(context))
            return program, binary
    program = cl.Program(context, source)
    try:
        # False turns off pyopencl's own cache, which would keep a second copy.
        program.build(_options(context), cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        raise DeviceError(f"the OpenCL compiler failed. Its log follows.\n{error}") from None
    return program, bytes(program.binaries[0])
