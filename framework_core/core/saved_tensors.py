"""The tensors that a recorded step keeps for its backward pass.

This library's writes are counted, so a change is noticed. Another library's cannot be, so memory
that is shared with one is saved as a copy.
"""

import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from device_sdk.host import views
from framework_core.core.tensor import Tensor, ops

Key = TypeVar("Key")

_live: set["weakref.ref[Saved[Any]]"] = set()


def duplicate(x: Any) -> Tensor:
    """A copy with the same strides, through which no gradient flows."""
    low = x._layout.low
    span: Tensor = ops.copy(x._alias()._view(views.span(x._layout), low))
    return span._view(x._layout, -low)


def _private(x: Tensor) -> tuple[Tensor, int]:
    copy = duplicate(x)  # a compiled backward pass expects the strides that it was traced with
    x.device.current_stream().synchronize()  # the other library may write at any time from now
    return copy, copy._writes


class Saved(Generic[Key]):
    __slots__ = ("__weakref__", "_entries")

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        self._entries = {
            key: _private(x) if x._is_shared else (x._alias(), x._writes)
            for key, x in tensors.items()
        }
        _live.add(weakref.ref(self, _live.discard))

    def tensors(self) -> dict[Key, Tensor]:
        return {key: x for key, (x, _) in self._entries.items()}

    def changed(self) -> tuple[Key, Tensor] | None:
        """The first that has been written to since it was saved."""
        for key, (x, writes) in self._entries.items():
            if x._writes != writes:
                return key, x
        return None


def before_sharing(x: Tensor) -> None:
    """Makes copies of all that is saved in the allocation of `x`."""
    if x._is_shared or x._is_fake:
        return
    for reference in list(_live):
        if saved := reference():
            for key, (kept, writes) in saved._entries.items():
                if kept._block == x._block and kept._writes == writes:
                    saved._entries[key] = _private(kept)
