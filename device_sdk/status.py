"""Turns a status of the ABI into an exception that says what failed, and where."""

import threading

from device_sdk import errors, value_checks

_CLASSES: dict[int, type[errors.Error]] = {
    2: errors.UnsupportedError,
    3: errors.InvalidArgumentError,
    4: errors.OutOfMemoryError,
    5: errors.DeviceLostError,
    7: errors.OutOfRangeError,
    8: errors.PluginLoadError,
    9: errors.CancelledError,
}

#: The kinds of collective in the header's order, and then a group of several kinds.
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"),
    *("send", "receive", "exchange"),
)

# The host's own labels, in the order of host.h; ops follow as they are first launched.
_labels = ["", "upload", "download", "memory copy", *COLLECTIVES]
_numbers = {name: number for number, name in enumerate(_labels)}
_lock = threading.Lock()

#: Its `error` is what a signal handler raised inside a plugin, which has cancelled that call.
interruption = threading.local()


def label_of(name: str) -> int:
    """The number that stands for an op in correlation ids; 0 once their 16 bits are used up."""
    with _lock:
        if name not in _numbers and len(_labels) < 2**16:
            _numbers[name] = len(_labels)
            _labels.append(name)
        return _numbers.get(name, 0)


def name_of(label: int) -> str:
    return _labels[label] if label < len(_labels) else ""


def exception(status: int, text: str, where: object, label: int, queued: int) -> BaseException:
    kind = _CLASSES.get(status, errors.DeviceError)
    if kind is errors.CancelledError and "error" in vars(interruption):
        raised: BaseException = vars(interruption).pop("error")
        return raised
    what = name_of(label)
    message = text or "the plugin gave no reason"
    if kind is errors.OutOfRangeError and (reason := value_checks.explained(message)) != message:
        message = reason
    elif queued and (what or kind is not errors.DeviceLostError):
        message = f"{what or 'work'}, queued earlier, failed: {message}"
    elif what:
        message = f"{what} failed: {message}"
    if kind is errors.DeviceLostError:
        return kind(f"{where or 'The device'} is lost for the rest of this process: {message}")
    return kind(message if where is None else f"{where}: {message}")
