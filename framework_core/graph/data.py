"""The elements of constants. One object stands for equal constants in all graphs, so a weight is
folded, uploaded and packed once however many shapes a model is compiled for."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, final

import numpy as np

from device_sdk.host import Array, Device, HostArray, Layout, transfer, views
from device_sdk.host.programs import constant_of

#: Constants of up to this many elements stay on the host as well.
SMALL = 1024
_MAX_DEPTH = 16

Compute = Callable[[], HostArray]

_lock = threading.RLock()
_known: "weakref.WeakValueDictionary[bytes, Data]" = weakref.WeakValueDictionary()


def _digest(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _described(layout: Layout) -> Hashable:
    return layout.dtype.name, layout.shape, layout.strides


@final
class Data:
    """Its elements are computed, downloaded or uploaded only when they are asked for."""

    def __init__(
        self,
        device: Device,
        layout: Layout,
        key: bytes,
        compute: Compute,
        depth: int = 0,
    ) -> None:
        self.device, self.layout, self.key = device, layout, key
        self.depth = depth  # how many computations wait behind this one
        self._compute = compute
        self._host: HostArray | None = None
        self._array: Array | None = None
        self._owners: object = None  # keep alive the identities that the key is made from

    @classmethod
    def _interned(
        cls, device: Device, layout: Layout, *parts: Any, compute: Any, depth: int = 0
    ) -> "Data":
        key = _digest(id(device), _described(layout), *parts)
        with _lock:
            return _known.get(key) or _known.setdefault(
                key, cls(device, layout, key, compute, depth)
            )

    @classmethod
    def of_array(cls, array: Array) -> "Data":
        """For a dense view of frozen memory."""
        owner, layout = constant_of(array), array._layout
        identity = owner.id_of(layout, array._offset)
        data = cls._interned(array.device, layout, identity, compute=lambda: transfer.read(array))
        data._array, data._owners = array, owner
        return data

    @classmethod
    def of_host(cls, device: Device, values: HostArray) -> "Data":
        values = np.array(values, order="C")
        contents = hashlib.sha256(values.reshape(-1).view(np.uint8).data).digest()
        layout = Layout(values.dtype, values.shape)
        return cls._interned(device, layout, contents, compute=lambda: values)

    @classmethod
    def derived(
        cls, device: Device, layout: Layout, recipe: str, sources: "list[Data]", compute: Compute
    ) -> "Data":
        """What `compute` gives, which `recipe` and `sources` determine."""
        depth = 1 + max((x.depth for x in sources), default=0)
        keys = [x.key for x in sources]
        data = cls._interned(device, layout, recipe, keys, compute=compute, depth=depth)
        data._owners = [x._owners for x in sources]
        if data.depth > _MAX_DEPTH:  # which bounds the recursion
            data._settle(data.host())
        return data

    @property
    def is_upload(self) -> bool:
        """Whether it comes from `of_host`, and not from frozen memory or other constants."""
        return self._owners is None

    def view(self, layout: Layout, offset: int) -> "Data":
        if layout == self.layout and not offset:
            return self
        key = _digest(self.key, _described(layout), offset)
        view = Data(self.device, layout, key, lambda: views.host_view(self.host(), layout, offset))
        view.depth, view._owners = self.depth, self._owners
        return view

    def _settle(self, values: HostArray) -> None:
        self._compute, self.depth = lambda: values, 0

    def host(self) -> HostArray:
        """Not to be written to."""
        with _lock:
            values = self._compute() if self._host is None else self._host
            if self._array is None or self.layout.size <= SMALL:
                self._host = values
            return values

    def array(self) -> Array:
        """In frozen device memory. The upload is queued on the current stream."""
        with _lock:
            if self._array is None:
                array = transfer.from_host(Array, self.device, self.host())
                array._freeze()
                self._compute, self.depth = lambda: transfer.read(array), 0
                self._array = array
                self._host = self._host if self.layout.size <= SMALL else None
            return self._array

    def number(self) -> complex | None:
        """The one value that all elements have, if the layout shows that there is only one."""
        layout = self.layout
        if not layout.size or layout.high - layout.low != layout.dtype.itemsize:
            return None
        number: complex = self.host().flat[0].item()
        return number
