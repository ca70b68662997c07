"""The kernels. Each module prepares the calls of the OpenCL C files that it names."""

from device_sdk.plugin import Accepts, Kernel
from device_sdk_opencl_gpu.kernels import (
    attention,
    convolution,
    elementwise,
    indexing,
    integer_products,
    movement,
    normalization,
    products,
    quantization,
    reductions,
    windows,
)

_FAMILIES = (
    movement,
    elementwise,
    reductions,
    indexing,
    products,
    attention,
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
