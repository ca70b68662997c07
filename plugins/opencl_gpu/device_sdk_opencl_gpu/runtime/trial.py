"""A script that builds and runs one kernel: `python trial.py PLATFORM_INDEX DEVICE_INDEX`.

It has a process of its own, since a broken runtime may abort.
"""

import secrets
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl


def main(platform_index: int, device_index: int) -> None:
    context = cl.Context([cl.get_platforms()[platform_index].get_devices()[device_index]])
    queue = cl.CommandQueue(context)
    salt = secrets.randbits(30)  # so that the runtime's own cache cannot hide a broken compiler
    source = f"#define SALT {salt}\n{Path(__file__).with_suffix('.cl').read_text('utf-8')}"
    program = cl.Program(context, source).build("-cl-std=CL1.2", cache_dir=False)  # type: ignore[arg-type]
    numbers = np.arange(64, dtype=np.uint32)
    expected = numbers * 3 + salt
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers)
    cl.Kernel(program, "trial")(queue, numbers.shape, None, buffer)
    cl.enqueue_copy(queue, numbers, buffer)
    if not np.array_equal(numbers, expected):
        sys.exit("the kernel ran without an error, but its result is wrong")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
