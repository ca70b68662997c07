"""Tensors of the types that devices lack: float8, and those of less than a byte."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from device_sdk.host import DType, HostArray, Shape, dtypes
from framework_core.core.tensor import Tensor

_WIDTHS = {
    8: "FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0",
    6: "FLOAT6E2M3 FLOAT6E3M2",
    4: "INT4 UINT4 FLOAT4E2M1",
    2: "INT2 UINT2",
}
#: The bits of each such type that the onnx package knows, by its dtype from ml_dtypes.
BITS: dict[DType, int] = {
    onnx.helper.tensor_dtype_to_np_dtype(number): bits
    for bits, names in _WIDTHS.items()
    for name, number in onnx.TensorProto.DataType.items()
    if name in names.split()
}


def wider(dtype: DType) -> DType:
    """A type of the catalogue that holds all its values."""
    return np.dtype(np.int8) if "int" in dtype.name else dtypes.float32


def byte_count(dtype: DType, shape: Shape) -> int:
    return -(-math.prod(shape) * BITS.get(dtype, 8 * dtype.itemsize) // 8)


def packed_bytes(values: HostArray) -> HostArray:
    return np.frombuffer(onnx.numpy_helper.from_array(values).raw_data, np.uint8)


def unpacked_array(data: HostArray, dtype: DType, shape: Shape) -> HostArray:
    kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    proto = onnx.TensorProto(data_type=kind, dims=shape, raw_data=data.tobytes())
    return np.array(onnx.numpy_helper.to_array(proto))


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """`data` is a flat uint8 tensor with the bytes that an ONNX file would hold."""

    data: Any
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> HostArray:
        """An array with one byte for each element, whose dtype is from ml_dtypes."""
        data = self.data.numpy() if isinstance(self.data, Tensor) else self.data
        return unpacked_array(data, self.dtype, self.shape)
