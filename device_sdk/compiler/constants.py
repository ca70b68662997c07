"""The identity of frozen device memory, by which compilers and caches know a weight again."""

import functools
import hashlib
import itertools
import threading
import weakref

import numpy as np

from device_sdk._native import Array, Layout
from device_sdk.runtime import transfer

_ids = itertools.count(1)
_lock = threading.Lock()


class Constant:
    """One frozen allocation. It keeps that alive, so no other can take its address meanwhile."""

    def __init__(self, array: Array) -> None:
        self.bytes = array._view(
            Layout(np.dtype(np.uint8), (array._bytes,)), -array._offset
        )._alias()
        self._views: dict[tuple[Layout, int], int] = {}

    def id_of(self, layout: Layout, offset: int) -> int:
        """The id of the view whose first element is `offset` bytes into the allocation."""
        return self._views.setdefault((layout, offset), next(_ids))

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(transfer.read_span(self.bytes).data).digest()


_known: weakref.WeakValueDictionary[int, Constant] = weakref.WeakValueDictionary()


def constant_of(array: Array) -> Constant:
    with _lock:
        return _known.get(array._block) or _known.setdefault(array._block, Constant(array))
