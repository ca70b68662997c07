"""Shares memory with other libraries. NumPy makes and reads the DLPack capsules.

A capsule always describes host memory: the tensor's own where the plugin maps it, else a copy.
"""

import ctypes
import mmap
from typing import Any

import numpy as np

from device_sdk.host import (
    CaptureError,
    Device,
    DType,
    DTypeError,
    HostArray,
    InvalidArgumentError,
    Layout,
    UnsupportedError,
    dtypes,
    transfer,
    views,
)
from device_sdk.host.backends import Backend
from framework_core.core import hooks
from framework_core.core.saved_tensors import before_sharing
from framework_core.core.tensor import DLPACK_HOST, Tensor

# NumPy has no bfloat16, so such a capsule passes through it relabelled as uint16.
_UINT16 = np.dtype(np.uint16)
#: For each name of a capsule, the offset of the type code in the struct that it points to.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SharingError(InvalidArgumentError, BufferError):
    """Memory cannot be shared as asked."""


class NotExportedError(DTypeError, AttributeError):
    """An object does not speak DLPack."""


class _Memory:
    """Bytes at an address, for NumPy to view. It keeps their owner alive."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }


def _relabel(capsule: Any, old: DType, new: DType) -> bool:
    """Changes a capsule's dtype from `old`, if that is what it has."""
    if type(capsule).__name__ != "PyCapsule":
        return False
    if (name := _capsule_name(capsule)) not in _CODE_OFFSETS:
        return False
    start = _capsule_pointer(capsule, name)
    if name.endswith(b"versioned") and ctypes.c_uint32.from_address(start).value != 1:
        return False  # another major version may have another layout
    label = (ctypes.c_uint8 * 2).from_address(start + _CODE_OFFSETS[name])
    if list(label) != [dtypes.CODES[old], old.itemsize * 8]:
        return False
    label[0] = dtypes.CODES[new]
    return True


def mapped(x: Tensor) -> HostArray:
    """The tensor's own memory as a NumPy array, once the current stream's work is done."""
    if x.requires_grad:
        raise SharingError("autograd would miss writes to shared memory; detach() the tensor first")
    if not x.size:
        return np.empty(x.shape, x.dtype)
    before_sharing(x)
    try:
        address = x._map()
    except CaptureError:
        raise
    except UnsupportedError as error:
        raise SharingError(f"{error}, and copy is False") from None
    layout = x._layout
    span = np.asarray(_Memory(x._alias(), address + layout.low, layout.high - layout.low))
    if x._constant or x._is_read_only:
        span.flags.writeable = False
    return views.host_view(span, layout, -layout.low)


def export(x: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if stream is not None:
        raise SharingError(f"host memory is exported with stream=None, not {stream!r}")
    if dl_device is not None and tuple(getattr(n, "value", n) for n in dl_device) != DLPACK_HOST:
        raise SharingError(f"a tensor is exported to the host, not to DLPack device {dl_device}")
    # PyTorch ends the process on a negative stride, and not every consumer heeds "read-only".
    safe = x._layout.low == 0 and not (x._constant or x._is_read_only or x.requires_grad)
    share = copy is False or (not copy and safe and Backend.of(x.device).maps_memory)
    values = mapped(x) if share else x.numpy()
    if x.dtype == dtypes.bfloat16:
        values = values.view(_UINT16)
    try:
        capsule = values.__dlpack__(max_version=max_version)
    except BufferError as error:
        raise SharingError(str(error)) from None
    if x.dtype == dtypes.bfloat16:
        _relabel(capsule, _UINT16, dtypes.bfloat16)
    return capsule


class _Relabelled:
    """Stands between a producer and NumPy."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.is_bfloat16 = False

    def __dlpack__(self, **keywords: Any) -> Any:
        capsule = self.producer.__dlpack__(**keywords)
        self.is_bfloat16 = _relabel(capsule, dtypes.bfloat16, _UINT16)
        return capsule


def host_array(producer: Any, copy: bool | None) -> HostArray:
    """A view of the producer's memory, or of the copy that it makes on the host."""
    if isinstance(producer, np.ndarray):
        return producer
    kind = type(producer).__name__
    if not hasattr(producer, "__dlpack__"):
        raise NotExportedError(f"{kind} has no __dlpack__; use asarray")
    source: Any = _Relabelled(producer)
    try:
        device: Any = None if producer.__dlpack_device__()[0] == DLPACK_HOST[0] else "cpu"
        values = np.from_dlpack(source, device=device, copy=False if copy is False else None)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise SharingError(f"this {kind} cannot be read through DLPack: {error}") from error
    return values.view(dtypes.bfloat16) if source.is_bfloat16 else values


def _imported(values: HostArray, device: Device) -> Tensor:
    dtype, address = values.dtype, values.ctypes.data
    if dtype not in dtypes.CODES:
        raise UnsupportedError(f"a device cannot hold {dtype}")
    if not values.flags.writeable:
        raise UnsupportedError("the memory is read-only")
    if any(n % dtype.itemsize for n in (address, *values.strides)):
        raise UnsupportedError("the elements are not aligned to their size")
    layout = Layout(dtype, values.shape, tuple(n // dtype.itemsize for n in values.strides))
    # A plugin imports from its own alignment. The bytes back to there are in the same page, and
    # outside the view.
    lead = (address + layout.low) % min(device.info.alignment, mmap.PAGESIZE) - layout.low
    span = np.asarray(_Memory(values, address - lead, lead + layout.high))
    return Tensor._import(device, Layout(span.dtype, span.shape), span)._view(layout, lead)._alias()


def from_host(values: HostArray, device: Device, copy: bool | None) -> Tensor:
    """A tensor in the array's own memory if `copy` allows it and the plugin imports memory."""
    if not copy and values.size:
        try:
            return _imported(values, device)
        except UnsupportedError as error:
            if copy is False:
                raise SharingError(f"{error}, and copy is False") from None
    native = values.astype(dtypes.as_dtype(values.dtype), copy=False)
    return transfer.from_host(Tensor, device, native)


hooks.export_dlpack, hooks.map_to_host = export, mapped
