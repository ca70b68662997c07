"""The objects that Python plugins have handed to the host, by their handles."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from device_sdk.abi import C
from device_sdk.errors import PluginLoadError
from device_sdk.plugin._callbacks import Handles
from device_sdk.plugin._devices import Device
from device_sdk.plugin._kernels import Accepts, Operand
from device_sdk.plugin._streams import Event, Stream, Submission

T = TypeVar("T")
DeviceClass = type[Device[Any]]

OK: int = C.DSDK_OK

devices = Handles[Device[Any]]("dsdk_device *")
streams = Handles[Stream]("dsdk_stream *")
events = Handles[Event]("dsdk_event *")
allocations = Handles[Operand[Any]]("dsdk_memory")  # each as a launch sees it at offset 0

#: For each allocation that wraps host memory, what gives that memory back.
releases: dict[int, Callable[[], None]] = {}


def submission(stream: Any, sink: Any) -> Submission:
    return Submission(streams.get(stream), sink.correlation_id)


def overrides(device_class: DeviceClass, method: str) -> bool:
    return getattr(device_class, method) is not getattr(Device, method)


def offers(device_class: DeviceClass, methods: Sequence[str], what: str) -> bool:
    """Whether a device has methods that come all or none."""
    missing = [name for name in methods if not overrides(device_class, name)]
    if 0 < len(missing) < len(methods):
        owner = device_class.__name__
        raise PluginLoadError(f"{owner} has part of {what}, and also needs {', '.join(missing)}")
    return not missing


def checked(value: T, expected: type, source: str) -> T:
    """Catches a forgotten `return` where it was forgotten, and not in some later call."""
    if not isinstance(value, expected):
        raise TypeError(f"{source} must return {expected.__name__}, not {type(value).__name__}")
    return value


def listed(items: Any, expected: type[T], source: str) -> list[T]:
    """A copy of `items`, which must be a sequence of `expected` objects."""
    kind = expected.__name__
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise PluginLoadError(f"{source} must be a list of {kind} objects, not {items!r}")
    for item in items:
        if not isinstance(item, expected):
            raise PluginLoadError(f"{source} must hold {kind} objects, not {item!r}")
    return list(items)


def accepted(accepts: object, owner: str) -> int:
    if not isinstance(accepts, Accepts):
        raise PluginLoadError(f"the accepts of {owner} must be Accepts flags, not {accepts!r}")
    return accepts.value


def add_allocation(memory: object, source: str) -> int:
    if memory is None:
        raise TypeError(f"{source} must return an object that stands for the memory, not None")
    return int(allocations.add(Operand(memory, 0, None)))
