"""Write a plugin in Python. It is served through the same C tables as a native one."""

from device_sdk.plugin._devices import Device, DeviceInfo, DeviceType
from device_sdk.plugin._kernels import Accepts, Call, Executable, Kernel, Launch, Operand, Tensor
from device_sdk.plugin._plugins import Config, Host, Option, Plugin, Threading
from device_sdk.plugin._streams import Event, QueuedError, Stream, Submission

__all__ = [
    "Accepts",
    "Call",
    "Config",
    "Device",
    "DeviceInfo",
    "DeviceType",
    "Event",
    "Executable",
    "Host",
    "Kernel",
    "Launch",
    "Operand",
    "Option",
    "Plugin",
    "QueuedError",
    "Stream",
    "Submission",
    "Tensor",
    "Threading",
]
