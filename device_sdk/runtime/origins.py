"""Where an op comes from: a model's node, or a line of the user's code."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType

#: The packages whose frames are never the place to look.
_LIBRARIES = {"device_sdk", "framework_core", "contextlib"}


class _Thread(threading.local):
    label = ""


_thread = _Thread()


@contextlib.contextmanager
def located(label: str) -> Iterator[None]:
    """Labels this thread's ops within the block, in place of their source lines."""
    previous, _thread.label = _thread.label, label
    try:
        yield
    finally:
        _thread.label = previous


def skip_package(name: str) -> None:
    """Has source lines point past a framework that stands between the user and the device."""
    _LIBRARIES.add(name)


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's code, and its stack level as the caller would count it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return frame, level


def source_line() -> str:
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def location() -> str:
    """This thread's label, or else the source line."""
    return _thread.label or source_line()
