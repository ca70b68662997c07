"""What happens when an op has to run on the host."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from device_sdk import status
from device_sdk.errors import FallbackWarning, InvalidArgumentError, UnsupportedError
from device_sdk.runtime import origins
from device_sdk.runtime.device import Device

_POLICIES = ("allow", "warn", "error")
_policy: ContextVar[str | None] = ContextVar("fallback", default=None)
_lock = threading.Lock()


def _checked(policy: str, source: str) -> str:
    if policy not in _POLICIES:
        raise InvalidArgumentError(f"{source} must be allow, warn or error, not {policy!r}")
    return policy


@contextmanager
def fallback(policy: str) -> Iterator[None]:
    """Sets, for this thread, what a host fallback does besides being counted.

    "warn" warns once for each op and device, "error" raises `UnsupportedError`, and "allow" is
    silent. Outside any such block DEVICE_SDK_FALLBACK decides, and the default is "warn".
    """
    token = _policy.set(_checked(policy, "the fallback policy"))
    try:
        yield
    finally:
        _policy.reset(token)


def _current_policy() -> str:
    variable = os.environ.get("DEVICE_SDK_FALLBACK", "").strip().lower() or "warn"
    return _policy.get() or _checked(variable, "DEVICE_SDK_FALLBACK")


@dataclass(frozen=True)
class Fallback:
    """Why one call cannot run on its device."""

    op: str
    call: str
    reason: str  # empty if the plugin has no kernel for the op at all
    forced: bool = False  # by DEVICE_SDK_FORCE_HOST, which no policy overrules
    missing: tuple[str, ...] = ()  # the kernels with which its decomposition would run

    def explain(self, device: Device) -> str:
        return f"{device} has no kernel for {self.call}{': ' * bool(self.reason)}{self.reason}."

    @contextmanager
    def running(self, device: Device) -> Iterator[None]:
        """Surrounds the host's work. It raises, or warns and counts, as the policy says."""
        policy = "allow" if self.forced else _current_policy()
        if policy == "error":
            block = 'fallback("error") or the option --strict, which overrule DEVICE_SDK_FALLBACK'
            source = block if _policy.get() else "DEVICE_SDK_FALLBACK=error"
            raise UnsupportedError(
                f"{self.explain(device)}\nHost fallback is off. To allow it, remove {source}. "
                "`device-sdk coverage` lists all that a model lacks."
            )
        if policy == "warn" and self.op not in device._warned:
            message = f"{self.explain(device)} It runs on the host; this is said once for each op."
            warnings.warn(message, FallbackWarning, stacklevel=origins.user_frame()[1])
            device._warned.add(self.op)
        with _lock:
            device._fallbacks[self.op] += 1
            device._fallback_reasons[self.op] = self.reason or "no kernel"
        start = time.monotonic_ns()
        yield
        device._record_fallback(status.label_of(self.op), start)  # if a profile is running


#: Each is told of the work that `foreign_fallback` timed: the device, the fallback, the seconds.
listeners: list[Callable[[Device, Fallback, float], None]] = []


@contextmanager
def foreign_fallback(device: Device, op: str, call: str, reason: str) -> Iterator[None]:
    """Around an op that another framework runs on its own CPU, which is a fallback like any."""
    with (record := Fallback(op, call, reason)).running(device):
        start = time.perf_counter()
        yield
    for listener in tuple(listeners):
        listener(device, record, time.perf_counter() - start)
