"""Write a plugin in Python. It is served through the same C tables as a native one."""

from device_sdk.plugin._collectives import Collective, CollectiveKind, Communicator, Membership
from device_sdk.plugin._config import Config, Host, Option, Threading
from device_sdk.plugin._devices import Device, DeviceInfo, DeviceType
from device_sdk.plugin._graphs import (
    Compilation,
    Compiler,
    Constant,
    Graph,
    Node,
    Symbol,
    SymbolicExecutable,
)
from device_sdk.plugin._kernels import Accepts, Call, Executable, Kernel, Launch, Operand, Tensor
from device_sdk.plugin._ops import Op, Pattern, ResultType
from device_sdk.plugin._plugins import Plugin
from device_sdk.plugin._streams import Event, QueuedError, Stream, Submission
from device_sdk.plugin._traces import TraceKind, TraceRecord
from device_sdk.runtime.collectives import Reduction

__all__ = [
    "Accepts",
    "Call",
    "Collective",
    "CollectiveKind",
    "Communicator",
    "Compilation",
    "Compiler",
    "Config",
    "Constant",
    "Device",
    "DeviceInfo",
    "DeviceType",
    "Event",
    "Executable",
    "Graph",
    "Host",
    "Kernel",
    "Launch",
    "Membership",
    "Node",
    "Op",
    "Operand",
    "Option",
    "Pattern",
    "Plugin",
    "QueuedError",
    "Reduction",
    "ResultType",
    "Stream",
    "Submission",
    "Symbol",
    "SymbolicExecutable",
    "Tensor",
    "Threading",
    "TraceKind",
    "TraceRecord",
]
