"""A device whose tensors lie in host memory, where ONNX runtimes take them from."""

from typing import Any

import numpy as np

from device_sdk.dtypes import HostArray
from device_sdk.plugin._devices import Device
from device_sdk.plugin._kernels import Accepts, Call, Executable, Kernel, Launch, Operand, Tensor
from device_sdk.plugin._streams import Submission

_ALIGNMENT = 64
ANY_LAYOUT = Accepts.STRIDES | Accepts.NEGATIVE_STRIDES | Accepts.OFFSETS | Accepts.SCALARS


class HostMemoryDevice(Device[HostArray]):
    """Override `allocate` to return the bytes of memory that your runtime reads faster."""

    def allocate(self, size: int) -> HostArray:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % _ALIGNMENT
        return padded[start : start + size]

    def upload(self, dst: HostArray, offset: int, src: memoryview, on: Submission) -> None:
        dst.data[offset : offset + len(src)] = src

    def download(self, dst: memoryview, src: HostArray, offset: int, on: Submission) -> None:
        dst[:] = src.data[offset : offset + len(dst)]

    def copy(
        self,
        dst: HostArray,
        dst_offset: int,
        src: HostArray,
        src_offset: int,
        size: int,
        on: Submission,
    ) -> None:
        dst[dst_offset : dst_offset + size] = src[src_offset : src_offset + size]

    def map(self, memory: HostArray) -> memoryview:
        return memory.data


def _prepare_copy(device: Device[Any], call: Call) -> Executable:
    def elements(x: Tensor, at: Operand[Any]) -> HostArray:
        held = at.scalar or device.map(at.memory)
        size = x.dtype.itemsize
        bits = np.dtype(f"u{size}") if size <= 8 else x.dtype
        return np.ndarray(x.shape, bits, held, at.offset, [step * size for step in x.strides])

    (source,), (target,) = call.inputs, call.outputs
    assert source is not None

    def launch(given: Launch[Any]) -> None:
        elements(target, given.outputs[0])[...] = elements(source, given.inputs[0])

    return Executable(launch)


#: A copy that stands alone is not worth a compilation, and works for every dtype.
COPY = Kernel("dsdk.copy", _prepare_copy, accepts=ANY_LAYOUT)
