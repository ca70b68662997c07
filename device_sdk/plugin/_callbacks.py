"""Python functions as the slots of a C table, with exceptions as statuses."""

import _thread
import ctypes
import itertools
import logging
import signal
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, TypeVar

from device_sdk import errors, status
from device_sdk.abi import C, ffi
from device_sdk.plugin._streams import QueuedError

T = TypeVar("T")

_STATUSES: tuple[tuple[type[BaseException], int], ...] = (
    (KeyboardInterrupt, C.DSDK_CANCELLED),
    (MemoryError, C.DSDK_OUT_OF_MEMORY),
    (errors.UnsupportedError, C.DSDK_UNSUPPORTED),
    (errors.InvalidArgumentError, C.DSDK_INVALID_ARGUMENT),
    (errors.DTypeError, C.DSDK_INVALID_ARGUMENT),
    (errors.OutOfRangeError, C.DSDK_INDEX_ERROR),
    (errors.DeviceLostError, C.DSDK_DEVICE_LOST),
    (errors.PluginLoadError, C.DSDK_UNAVAILABLE),
)
_ELISION = b"\n[...]\n"
_numbers = itertools.count(1)


class Handles(dict[Any, T], Generic[T]):
    """Python objects by the opaque value that stands for them in C. No value is used twice."""

    def __init__(self, ctype: str) -> None:
        self._ctype = ffi.typeof(ctype)
        # What the host has not destroyed by the exit must stay. A driver's destructors would wait
        # for work that Ctrl-C has abandoned, or for threads that a forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def add(self, item: T) -> Any:
        number = next(_numbers)
        handle = ffi.cast(self._ctype, number) if self._ctype.kind == "pointer" else number
        self[handle] = item
        return handle


class Arena:
    """Keeps C objects alive, which a pointer stored in another C object does not."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def keep(self, item: T) -> T:
        self._kept.append(item)
        return item

    def struct(self, ctype: str, /, *slots: Callable[..., Any], **fields: Any) -> Any:
        """A struct that starts with its size. Each of `slots` goes into the field of its name."""
        struct = self.keep(ffi.new(f"{ctype} *", {"size": ffi.sizeof(ctype)}))
        self.assign(struct, **{slot.__name__: slot for slot in slots}, **fields)
        return struct

    def assign(self, struct: Any, /, **fields: Any) -> None:
        """Sets fields to what a plugin declared, and names the one that cannot hold its value."""
        declared = dict(ffi.typeof(struct).item.fields)
        for key, value in fields.items():
            try:
                setattr(struct, key, self._in_c(declared[key].type, value))
            except (TypeError, OverflowError):
                raise errors.PluginLoadError(f"its {key} cannot be {value!r}") from None

    def _in_c(self, ctype: Any, value: Any) -> Any:
        """A function becomes a callback, and a text or a list of structs an array."""
        if ctype.kind == "function":
            return self.keep(_callback(ctype, value)) if value else ffi.NULL
        if ctype is ffi.typeof("char *"):
            if not isinstance(value, str) or "\0" in value:
                raise errors.PluginLoadError(
                    f"it declares {value!r} where a text without NUL is due"
                )
            return self.keep(ffi.new("char[]", value.encode(errors="replace")))
        if ctype.kind == "pointer" and isinstance(value, list):
            return self.keep(ffi.new(ffi.getctype(ctype.item, "[]"), value))
        return value


def text_of(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="surrogateescape"))


def fit(text: str, capacity: int) -> bytes:
    """The start of `text` as UTF-8, short enough to leave room for a NUL."""
    return text.encode(errors="replace")[: capacity - 1].decode(errors="ignore").encode()


def _callback(ctype: Any, function: Callable[..., Any]) -> Any:
    """A fallible function must name its sink `sink`.

    An interrupt can arrive before a `try` block is entered, so cffi's own handler does the
    catching. Should the handler be interrupted in turn, the status is still a failure.
    """
    if ctype.result is ffi.typeof("dsdk_status"):
        return ffi.callback(ctype, function, error=C.DSDK_FAILED, onerror=_fail)
    return ffi.callback(ctype, function, onerror=_warn)


def _is_from_signal_handler(trace: TracebackType) -> bool:
    """Python runs the application's handlers within whatever code is running, a plugin's too."""
    handlers = {getattr(signal.getsignal(x), "__code__", None) for x in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(trace))


def _fail(kind: type, error: BaseException, trace: TracebackType) -> int:
    sink = trace.tb_frame.f_locals["sink"]
    if not isinstance(error, errors.Error | QueuedError) and _is_from_signal_handler(trace):
        status.interruption.error = error
        return int(C.DSDK_CANCELLED)
    if isinstance(error, QueuedError):
        sink.correlation_id = error.correlation_id
        error = error.error
    else:
        error = error.with_traceback(trace.tb_next or trace)
    message = _explain(error, sink.capacity) + b"\0"
    ffi.memmove(sink.text, message, len(message))
    return next((code for known, code in _STATUSES if isinstance(error, known)), C.DSDK_FAILED)


def _explain(error: BaseException, capacity: int) -> bytes:
    """The SDK's own errors are answers, and speak for themselves. Others bring a traceback."""
    if isinstance(error, errors.Error):
        return fit(str(error) or type(error).__name__, capacity)
    summary = traceback.format_exception_only(error)[0].strip()
    whole = f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()}"
    encoded = whole.encode(errors="replace")
    if len(encoded) < capacity or capacity < 8 * len(_ELISION):
        return fit(whole, capacity)
    # The innermost frames, which matter most, come last.
    head = fit(whole, capacity // 4) + _ELISION
    return head + encoded[len(head) + 1 - capacity :].decode(errors="ignore").encode()


def _warn(kind: type, error: BaseException, trace: TracebackType) -> None:
    """Handles an exception in a call that has no status to carry it."""
    if isinstance(error, KeyboardInterrupt):
        # Raised again at once, it would land in this handler and be lost.
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        logging.getLogger("device_sdk").warning(
            "a plugin raised an exception in %s, which cannot fail",
            trace.tb_frame.f_code.co_name,
            exc_info=error.with_traceback(trace),
        )
