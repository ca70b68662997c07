"""What the kernels need to know about a device."""

from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from device_sdk_opencl_gpu.runtime.options import Settings


class Tiles(NamedTuple):
    """The shape of the matrix product's work; see matmul_gpu.cl and matmul_cpu.cl."""

    group: int
    span: int
    rows: int
    vectors: int
    depth: int

    @property
    def constants(self) -> dict[str, int]:
        return {"SPAN": self.span, "ROWS": self.rows, "VECTORS": self.vectors, "DEPTH": self.depth}


def rounds_correctly(device: cl.Device) -> bool:
    """Whether float32 division and square root can be built to round as in IEEE 754."""
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def has_float64(device: cl.Device) -> bool:
    return "cl_khr_fp64" in device.extensions.split()


@dataclass(frozen=True)
class Profile:
    variant: str  # "gpu": many narrow work-items that cooperate. "cpu": few wide ones, each alone.
    compute_units: int
    max_group: int  # a power of two
    local_memory: int
    has_float64: bool
    rounds_correctly: bool
    always_index_64: bool

    @classmethod
    def of(cls, device: cl.Device, settings: Settings) -> "Profile":
        variant = settings.variant
        if variant == "auto":
            is_cpu = device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU
            # A CPU without vectors, such as Mesa's llvmpipe, runs work-items in lanes like a GPU.
            variant = "cpu" if is_cpu and device.native_vector_width_float > 1 else "gpu"
        max_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
        return cls(
            variant,
            device.max_compute_units,
            1 << max_group.bit_length() - 1,
            device.local_mem_size,
            has_float64(device),
            rounds_correctly(device),
            settings.index_bits == "64",
        )

    @property
    def parallelism(self) -> int:
        """The number of work-items that keeps the device busy."""
        return self.compute_units * (4 if self.variant == "cpu" else 2048)

    def width(self, itemsize: int) -> int:
        """The elements in a work-item's vector."""
        return min(16, 64 // itemsize) if self.variant == "cpu" else 4

    @property
    def stint(self) -> int:
        """Vectors that an independent work-item handles in turn. With 1, reads coalesce."""
        return 64 if self.variant == "cpu" else 1

    @property
    def group(self) -> int:
        """The work-group size to try first."""
        if self.variant == "cpu":
            return 1
        # An item takes up to 32 bytes of local memory, and the driver needs some too.
        fitting = 1 << (self.local_memory // 64).bit_length() - 1
        return min(256, self.max_group, fitting)
