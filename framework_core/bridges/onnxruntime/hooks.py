"""What the library calls in Python, and how an exception gets back to ONNX Runtime."""

import atexit
import functools
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from device_sdk.host import (
    DTypeError,
    Error,
    InvalidArgumentError,
    OutOfRangeError,
    UnsupportedError,
    bridging,
)
from device_sdk.host.backends import Backend
from framework_core.bridges.onnxruntime import tensors
from framework_core.bridges.onnxruntime.api import api_of, ffi, lib, text
from framework_core.bridges.onnxruntime.profiling import Profiler
from framework_core.bridges.onnxruntime.provider import Provider

#: The twin of each of the library's objects, by its address.
_objects: dict[int, Any] = {}
_kept: list[Any] = []


def _open(plugin: Any, index: int, device: Any) -> None:
    device[0] = tensors.address_of(Backend.find(text(plugin)).open([index]))


def _create(
    ep: int, table: Any, offer: Any, position: int, options: Any, logger: Any, device: Any
) -> None:
    api, offered = api_of(table), offer.devices[position]
    provider = _objects[ep] = Provider(api, text(offer.provider), api.entries(options), logger)
    plugin = Backend.find(text(offer.plugin))
    if opened := provider.open(plugin, offered.index, has_device_memory=bool(offered.memory_id)):
        device[0] = tensors.address_of(opened)


def _compile(ep: int, graph: Any, fused: Any, partition: int, context_node: Any) -> None:
    _objects[partition] = _objects[ep].compile(graph, fused, context_node)


def _start_profile(address: int, ep: int, offset: int) -> None:
    _release(address)
    provider = _objects[ep]
    _objects[address] = provider, (profiler := Profiler(provider.api, offset))
    provider.profilers.add(profiler)


def _end_profile(address: int, container: Any) -> None:
    if profiler := _release(address):
        profiler.deliver(container)


def _release(address: int) -> Profiler | None:
    match _objects.pop(address, None):
        case (Provider() as provider, Profiler() as profiler):
            provider.profilers.discard(profiler)
            return profiler
    return None


_HOOKS: dict[str, Callable[..., object]] = {
    "open": _open,
    "create": _create,
    "claim": lambda ep, graph, support: _objects[ep].claim(graph, support),
    "compile": _compile,
    "start": lambda ep: _objects[ep].start(),
    "compute": lambda partition, context: _objects[partition].compute(context),
    "start_profile": _start_profile,
    "end_profile": _end_profile,
    "release": _release,
}


def _raise_in(caller: FrameType, error: BaseException) -> None:
    """Has the frame that called ONNX Runtime raise `error`, in place of what that call gives.

    Only a trace function can replace an exception that is on its way, as a debugger's does to quit.
    Python then drops it and stops tracing, so the earlier tracer is put back at that moment.
    """

    def trace(*_: object) -> NoReturn:
        raise error

    caller.f_trace = None  # which ends an earlier interruption
    caller.f_trace = functools.partial(trace)  # an object that no traceback keeps alive
    weakref.finalize(caller.f_trace, sys.settrace, sys.gettrace())
    sys.settrace(lambda *_: None)


def _fail(kind: type[BaseException], error: BaseException, frames: Any) -> bool:
    """No code is EP_FAIL, after which ONNX Runtime's Python would switch to its CPU."""
    code, message = lib.ORT_FAIL, str(error)
    if isinstance(error, InvalidArgumentError | DTypeError | OutOfRangeError):
        code = lib.ORT_INVALID_ARGUMENT
    elif isinstance(error, UnsupportedError):
        code = lib.ORT_NOT_IMPLEMENTED
    elif not isinstance(error, Exception):  # from a signal's handler
        if caller := sys._getframe().f_back:
            _raise_in(caller, error.with_traceback(None))
        message = kind.__name__
    elif not isinstance(error, Error | Warning):
        message = "".join(traceback.format_exception(kind, error, frames, limit=-8))
    # The library's limit must not cut a character in two.
    cut = message.encode(errors="backslashreplace")[:8000].decode(errors="ignore")
    lib.dsdk_ort_fail(code, cut.encode())
    return False


def _succeeds(function: Callable[..., object], *arguments: Any) -> bool:
    function(*arguments)
    return True


def _close() -> None:
    """Before the plugins close, and before Python would end a thread that is inside a hook."""
    while lib.dsdk_ort_close() > 0:
        time.sleep(0.005)
    _objects.clear()


@functools.cache
def install() -> None:
    table = ffi.new("dsdk_ort_hooks *")
    types = {name: field.type for name, field in ffi.typeof(table).item.fields}
    for name, function in _HOOKS.items():
        hook = functools.partial(_succeeds, function)
        _kept.append(ffi.callback(types[name], hook, onerror=_fail))
        setattr(table, name, _kept[-1])
    lib.dsdk_ort_install(bridging.table_address(), table)
    atexit.register(_close)
