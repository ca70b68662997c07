"""ONNX Runtime's tensors, as tensors on a device or arrays on the host that share their memory."""

import functools
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

import framework_core as fc
from device_sdk.host import Device, DType, HostArray, Layout, Shape, bridging, transfer
from framework_core.bridges.onnxruntime.api import ffi, lib
from framework_core.core.tensor import Tensor, op
from framework_core.onnx import reader
from framework_core.onnx.packed import BITS, PackedTensor, byte_count

#: A tensor may be on another instance of the plugin than the session is.
Buffer: TypeAlias = Tensor | HostArray

_RENUMBERED = {
    lib.ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2: "UINT2",
    lib.ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2: "INT2",
}
_devices: dict[int, Device] = {}


def address_of(device: Device) -> int:
    """For the library to allocate on it."""
    _devices[address := bridging.device_address(device)] = device
    return address


def onnx_type(number: int) -> int:
    """ONNX's number for an element type of ONNX Runtime, or 0 if it is newer than our API."""
    if number <= lib.ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1:
        return number
    return int(getattr(TensorProto, _RENUMBERED.get(number, ""), 0))


@functools.cache
def dtype_of(number: int) -> DType:
    return reader.dtype_of(onnx_type(number), "a tensor")


def host_bytes(address: int, count: int) -> HostArray:
    if not count:
        return np.empty(0, np.uint8)
    return np.frombuffer(ffi.buffer(ffi.cast("char *", address), count), np.uint8)


def shape_of(described: Any) -> tuple[int, ...]:
    return tuple(ffi.unpack(described.shape, described.rank)) if described.rank else ()


def stored_layout(dtype: DType, shape: Shape) -> Layout:
    """That of a packed type is its bytes."""
    return Layout(fc.uint8, (byte_count(dtype, shape),)) if dtype in BITS else Layout(dtype, shape)


def scratch(device: Device | None, dtype: DType, shape: Shape) -> Buffer:
    """For an output that nothing reads. Without a device it is on the host."""
    layout = stored_layout(dtype, shape)
    return Tensor._allocate(device, layout) if device else np.empty(layout.shape, layout.dtype)


@functools.lru_cache(maxsize=256)
def _described(element_type: int, shape: Shape) -> tuple[DType, Layout]:
    dtype = dtype_of(element_type)
    return dtype, stored_layout(dtype, shape)


def view(described: Any) -> Buffer | PackedTensor:
    """Of a `dsdk_ort_tensor`. It must not outlive the call from ONNX Runtime."""
    shape = shape_of(described)
    dtype, layout = _described(described.type, shape)
    data: Buffer
    if described.device:
        data = Tensor._at(_devices[described.device], described.address, layout)
    else:
        data = host_bytes(described.address, layout.high).view(layout.dtype).reshape(layout.shape)
    return PackedTensor(data, dtype, shape) if dtype in BITS else data


def on_device(x: Buffer, device: Device) -> Tensor:
    """At the start of an allocation.

    From its second run on, ONNX Runtime carves the tensors between partitions out of one block. The
    partition would be compiled again for those offsets.
    """
    if not isinstance(x, Tensor):
        return transfer.from_host(Tensor, device, x)
    return x if x.device is device and not x._offset else transfer.to_device(x, device)


def on_host(x: Buffer) -> HostArray:
    return transfer.read(x) if isinstance(x, Tensor) else x


def _dense(x: Tensor) -> Tensor:
    dense: Tensor = x if x._layout.contiguous else op.copy(x)
    return dense


def store(target: Buffer, x: Buffer) -> None:
    """Copies between any two places."""
    if target is x or not x.size:
        return
    if not isinstance(x, Tensor):
        if isinstance(target, Tensor):
            transfer.write(target, x)
        else:
            target[...] = x
    elif not isinstance(target, Tensor):
        if target.flags.c_contiguous:
            _dense(x)._download(target.reshape(-1).view(np.uint8))
        else:
            target[...] = transfer.read(_dense(x))
    elif x._layout.contiguous and target._layout.contiguous:
        if not target._copy_from(x):
            transfer.write(target, transfer.read(x))
    else:
        op.copy(
            x if x.device is target.device else transfer.to_device(x, target.device), out=target
        )


def span(x: Buffer) -> tuple[int, int, int]:
    """Its allocation, which is 0 for all of the host's memory, and its range of bytes there."""
    if isinstance(x, Tensor):
        return x._block, x._offset, x._offset + x._layout.high
    start = x.__array_interface__["data"][0]
    return 0, start, start + x.nbytes
