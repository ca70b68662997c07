"""Records the eager calls that repeat, for shim/replays.h to launch without Python."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from device_sdk.host import Error
from device_sdk.host.bridging import Recording
from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.tracing import untraced

#: The dispatch key under which the shim finds the kernel of an op that it replays.
KEY = "PrivateUse3"

_thread = threading.local()
_library = torch.library.Library("device_sdk", "FRAGMENT")


def _borrowed(given: Sequence[Any]) -> list[Any] | None:
    """None for tensors that only the kernel itself can serve or refuse."""
    try:
        return [*map(tensors.borrow, given)] if all(map(tensors.is_plain, given)) else None
    except Error:
        return None


def start_recording(arguments: Sequence[Any]) -> None:
    borrowed = _borrowed(arguments) if len({x.device for x in arguments}) == 1 else None
    _thread.recording = borrowed and Recording(borrowed)


def finish_recording(results: Sequence[Any], is_usable: bool) -> int:
    recording = vars(_thread).pop("recording")
    return recording.finish(_borrowed(results) if is_usable else None) if recording else 0


def install() -> None:
    for function, schema in (
        (start_recording, "(Tensor[] arguments) -> ()"),
        (finish_recording, "(Tensor[] results, bool is_usable) -> int"),
    ):
        _library.impl(_library.define(function.__name__ + schema), untraced(function), "CPU")
