"""Registers a plugin during `import torch`, or else a stand-in that says why it is missing."""

import re
import types
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NoReturn

import torch

from device_sdk.host import Error
from device_sdk.host.backends import parse_target
from framework_core.bridges.torch import (
    device_of_rank,
    isolation,
    libraries,
    naming,
    register_plugin,
)


class _Unavailable(types.ModuleType):
    """`torch.<name>` for a plugin that failed, in the manner of `torch.cuda` without a driver."""

    def __init__(self, alias: str, failure: Exception) -> None:
        super().__init__(f"torch.{alias}")
        kind = "" if isinstance(failure, Error) else f"{type(failure).__name__}: "
        self._message = f"the device {alias} is not available: {kind}{failure}"
        self._failure = failure

    def _lazy_init(self, *_: Any, **__: Any) -> NoReturn:
        """PyTorch calls this before it puts anything on the device."""
        raise RuntimeError(self._message) from self._failure

    init = current_device = set_device = device = get_device_name = _lazy_init
    current_stream = get_rng_state = set_rng_state = fallback_counts = _lazy_init

    def is_available(self) -> bool:
        return False

    is_initialized = _is_in_bad_fork = is_available

    def device_count(self) -> int:
        return 0

    def manual_seed_all(self, seed: int) -> None:
        """`torch.manual_seed` calls this, whatever device the program uses."""

    def synchronize(self, device: Any = None) -> None:
        """The profiler calls this unasked."""

    def get_amp_supported_dtype(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]


class _AbsentHooks(torch._C._acc.PrivateUse1Hooks):  # type: ignore[misc]
    def is_available(self, *_: Any) -> bool:
        return False

    is_built = has_primary_context = is_available


def _is_slot_free() -> bool:
    return bool(torch._C._get_privateuse1_backend_name() == "privateuseone")


def _has_rivals() -> bool:
    """Whether a stand-in could displace a device that works. Two entries are ours and its own."""
    return torch.accelerator.is_available() or len(entry_points(group="torch.backends")) > 2


def _apparent_name(target: str) -> str:
    """Of `NAME`, `NAME:INDEX`, or a file that may not load, such as `build/libNAME.so`."""
    file = Path(target).name.lower()
    return re.split("[.:]", file.removeprefix("lib") if ".so" in file else file)[0]


def _stand_in(alias: str, failure: Exception) -> None:
    if not torch.accelerator.is_available():
        isolation.hide_from_flex_attention()
    torch.utils.rename_privateuse1_backend(alias)
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module(alias, _Unavailable(alias, failure))
    torch._C._acc.register_python_privateuseone_hook(_AbsentHooks())
    libraries.install()


def load(target: str, alias: str | None, *, is_requested: bool) -> None:
    """Opens no device, because launchers and loader workers import PyTorch too.

    It raises what the user should hear of now. That excludes the failure of a package's default,
    which may just lack its hardware, if a stand-in can report it later.
    """
    if not (is_requested or _is_slot_free()):
        return
    name = _apparent_name(target)
    try:
        plugin, index = parse_target(target)
        name = plugin.name
        index = device_of_rank(plugin) if index is None else index
        if (index or 0) >= plugin.device_count:
            plugin.open([index or 0])  # for its error
        register_plugin(plugin, index or 0, alias)
    except Exception as failure:
        alias = alias or naming.spelled_out(name)
        is_possible = _is_slot_free() and naming.is_free(alias, dir(torch))
        if is_possible and (is_requested or not _has_rivals()):
            _stand_in(alias, failure)
            if not is_requested:
                return
        raise
