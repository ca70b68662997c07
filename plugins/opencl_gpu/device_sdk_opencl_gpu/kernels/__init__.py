"""The kernels. Each module prepares the calls of the OpenCL C files that it names."""

from device_sdk.plugin import Accepts, Kernel
from device_sdk_opencl_gpu.kernels import (
    attention,
    convolution,
    elementwise,
    indexing,
    integer_products,
    movement,
    nbits,
    normalization,
    products,
    quantization,
    reductions,
    rotary,
    sorting,
    windows,
)

_FAMILIES = (
    movement,
    elementwise,
    reductions,
    indexing,
    sorting,
    products,
    nbits,
    attention,
    rotary,
    normalization,
    convolution,
    windows,
    quantization,
    integer_products,
)

KERNELS = tuple(
    Kernel(f"dsdk.{op}", prepare, accepts=~Accepts.DENSE)
    for family in _FAMILIES
    for op, prepare in family.KERNELS.items()
)
