"""Moves arrays between the host and devices, whatever their strides."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Array, Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.runtime.device import Device

A = TypeVar("A", bound=Array)


def read_span(array: Array) -> HostArray:
    """Every byte from the view's lowest address to its highest."""
    span = np.empty(array._layout.high - array._layout.low, np.uint8)
    array._download(span)
    return span


def read(array: Array) -> HostArray:
    """A host copy with the same strides."""
    return views.host_view(read_span(array), array._layout, -array._layout.low)


def write(array: Array, values: HostArray) -> None:
    """Stores `values`. The gaps of a strided view are read and written back."""
    layout = array._layout
    if layout.contiguous:
        array._upload(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return
    span = read_span(array)
    views.host_view(span, layout, -layout.low)[...] = values
    array._upload(span)


def from_host(kind: type[A], device: Device, values: HostArray) -> A:
    array = kind._allocate(device, Layout(values.dtype, values.shape))
    write(array, values)
    return array


class Uploader:
    """Uploads many arrays, with little host memory: it never gets far ahead of the device."""

    _AHEAD = 8 << 20  # bytes in staging memory, which the host keeps afterwards

    def __init__(self, device: Device) -> None:
        self._device, self._staged = device, 0
        self._latest: Array | None = None

    def array(self, kind: type[A], dtype: DType, shape: Shape, pieces: Iterable[HostArray]) -> A:
        """`pieces` are its elements, flat and in order. They may all share one buffer."""
        array, offset = kind._allocate(self._device, Layout(dtype, shape)), 0
        for piece in pieces:
            if self._latest is not None and self._staged >= self._AHEAD:
                self._latest._await()
                self._staged = 0
            write(array._view(Layout(dtype, piece.shape), offset), piece)
            offset += piece.nbytes
            self._latest, self._staged = array, self._staged + piece.nbytes
        return array


def to_device(array: A, device: Device) -> A:
    """A dense copy on any device: by the plugin where it can, else through the host."""
    result = type(array)._allocate(device, Layout(array.dtype, array.shape))
    if not (array._layout.contiguous and result._copy_from(array)):
        write(result, read(array))
    return result
