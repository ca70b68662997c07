"""Makes any plugin a device of the unmodified PyTorch wheel. See docs/pytorch.md."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from device_sdk.host import InvalidArgumentError, UnsupportedError, get_device
from device_sdk.host.backends import Backend, parse_target
from device_sdk.host.interception import skip_package
from framework_core.bridges.torch import naming, native

__all__ = ["backend", "register"]

_lock = threading.Lock()
_registered: dict[str, str] = {}  # the one plugin, and its name in PyTorch


def register(name: str, /, *, alias: str | None = None) -> str:
    """Registers a plugin, by its name or its library's path, and returns its device type's name.

    PyTorch knows it as `alias`, which by default is its name with any digits spelled out.
    Its first device that opens is the current one, or under torchrun the rank's own. The others
    are opened when they are used.
    A process can have one plugin registered. Registering it again changes nothing.
    """
    if not isinstance(name, str) or not isinstance(alias, str | None):
        raise InvalidArgumentError("register takes a plugin's name, and an alias, as strings")
    plugin, index = parse_target(name)
    index = device_of_rank(plugin) if index is None else index
    first = get_device(plugin.name) if index is None else plugin.open([index])
    return register_plugin(plugin, first.index, alias)


def device_of_rank(plugin: Backend) -> int | None:
    """Under torchrun, the ranks of a machine take the plugin's devices in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) % max(plugin.device_count, 1) if rank.isdecimal() else None


def register_plugin(plugin: Backend, first: int, alias: str | None) -> str:
    """As `register`, with the index of the current device, which this does not open."""
    library = native.build()
    import torch

    with _lock:
        known = _registered.get(plugin.name)
        if known is None or alias not in (None, known):
            alias = naming.checked(alias or naming.spelled_out(plugin.name), dir(torch))
            if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
                raise UnsupportedError(
                    f"cannot register {alias}: PyTorch has one slot for such a device in a "
                    f"process, and {owner} has taken it. Use a process for each."
                )
            _install(alias, plugin, first, library)
            _registered[plugin.name] = alias
        return _registered[plugin.name]


def _install(alias: str, plugin: Backend, first: int, library: Path) -> None:
    import torch

    from framework_core.bridges.torch import isolation

    accelerator = torch._C._get_accelerator()
    with isolation.keeping_defaults(alias):
        native.attach(library, plugin, first)
        # These need the ops that the shim has defined.
        from framework_core.bridges.torch import (
            autocast,
            default_backend,
            device_module,
            formats,
            kernels,
            libraries,
            storages,
            tensors,
        )

        tensors.devices.plugin = plugin
        torch.utils.rename_privateuse1_backend(alias)
        torch._register_device_module(alias, device_module)
    skip_package("torch")
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    kernels.install()
    formats.install()
    storages.install()
    default_backend.install()
    autocast.install(alias)
    libraries.install()
    if torch.distributed.is_available():
        from framework_core.bridges.torch import distributed

        distributed.install(alias, accelerator)


def backend(
    graph: Any, example_inputs: Sequence[Any], *, options: Any = None, mode: str | None = None
) -> Any:
    """For `torch.compile(model, backend=backend)`, which also knows it as "device_sdk".

    The modes are Inductor's, and change nothing here.
    """
    if not _registered:
        raise UnsupportedError("call framework_core.bridges.torch.register before compiling")
    from framework_core.bridges.torch import compiling

    return compiling.compile_graph(graph, example_inputs, options or {})
