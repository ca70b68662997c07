"""Tries OpenCL in a process of its own, since a runtime may abort. There are two probes:

`kernel PLATFORM_INDEX DEVICE_INDEX` builds and runs a kernel, and
`load RESOURCE=BYTES ...` starts every runtime with only that much room under each limit.
"""

import contextlib
import secrets
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl

from device_sdk_opencl_gpu.runtime import environment, limits


def kernel(platform_index: str, device_index: str) -> None:
    environment.prepare()
    platform = cl.get_platforms()[int(platform_index)]
    context = cl.Context([platform.get_devices()[int(device_index)]])
    queue = cl.CommandQueue(context)
    salt = secrets.randbits(30)  # so that the runtime's own cache cannot hide a broken compiler
    source = f"#define SALT {salt}\n{Path(__file__).with_suffix('.cl').read_text('utf-8')}"
    program = cl.Program(context, source).build("-cl-std=CL1.2", cache_dir=False)  # type: ignore[arg-type]
    numbers = np.arange(64, dtype=np.uint32)
    expected = numbers * 3 + salt
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers)
    cl.Kernel(program, "probe")(queue, numbers.shape, None, buffer)
    cl.enqueue_copy(queue, numbers, buffer)
    if not np.array_equal(numbers, expected):
        sys.exit("the kernel ran without an error, but its result is wrong")


def load(*rooms: str) -> None:
    limits.leave_only({int(kind): int(room) for kind, room in (x.split("=") for x in rooms)})
    environment.prepare()
    for platform in cl.get_platforms():
        with contextlib.suppress(cl.Error):  # an error is no danger
            for device in platform.get_devices():
                queue = cl.CommandQueue(cl.Context([device]))
                cl.enqueue_marker(queue).wait()


if __name__ == "__main__":
    try:
        if sys.argv[1] == "kernel":
            kernel(*sys.argv[2:])
        else:
            load(*sys.argv[2:])
    except cl.Error as error:  # its text has the build log
        sys.exit(str(error))
