"""The kernels. Each module prepares the calls of the OpenCL C files that it names."""

from device_sdk_opencl_gpu.kernels import (
    attention,
    convolution,
    elementwise,
    indexing,
    integer_products,
    movement,
    normalisation,
    products,
    quantisation,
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
    normalisation,
    convolution,
    windows,
    quantisation,
    integer_products,
)

KERNELS = tuple(kernel for family in _FAMILIES for kernel in family.KERNELS)
