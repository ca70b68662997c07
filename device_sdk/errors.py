"""The exceptions and warnings of the SDK."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that the SDK raises."""


class UnsupportedError(Error):
    """A valid request that cannot be served."""


class InvalidArgumentError(Error, ValueError):
    """An argument, a shape or an option is wrong."""


class DTypeError(Error, TypeError):
    """An operand has the wrong type or dtype."""


class OutOfRangeError(Error, IndexError):
    """An index, an axis or an element of a tensor is out of range."""


class ScalarOverflowError(InvalidArgumentError, OverflowError):
    """A Python integer does not fit the dtype that it is combined with."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed, even after the cache was released."""


class PluginLoadError(Error):
    """A plugin or a device cannot be found, loaded or opened."""


class DeviceError(Error, RuntimeError):
    """A plugin reported a failure."""


class DeviceLostError(DeviceError):
    """The device is gone for the rest of this process."""


class CaptureError(UnsupportedError):
    """A function does something that a graph cannot hold, such as branching on data."""


class CancelledError(Error, KeyboardInterrupt):
    """The user interrupted a call while it was inside a plugin."""


class FallbackWarning(UserWarning):
    """An op ran on the host because the device has no kernel for it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that helps after `word` was not found among `known`."""
    names = sorted(known)
    swapped = [name for name in names if sorted(name) == sorted(word.lower())]
    close = swapped or difflib.get_close_matches(word.lower(), names, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    if len(names) > 12:
        return f"Known names include: {', '.join(names[:12])}."
    return f"Known: {', '.join(names)}." if names else "There are none."
