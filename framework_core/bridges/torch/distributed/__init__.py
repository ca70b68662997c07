"""The device's backend for torch.distributed. See docs/pytorch-distributed.md."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.distributed.group import NAME, ProcessGroup, create_group


def _serve_groups_without_a_backend(alias: str) -> None:
    """Such a group would serve one kind of device, and nothing says yet which the program uses."""
    initialize = dist.BackendConfig.__init__

    def with_both(self: Any, backend: Any) -> None:
        initialize(self, backend)
        if backend == dist.Backend.UNDEFINED and set(self.device_backend_map) <= {alias, "cpu"}:
            self.device_backend_map = {alias: NAME, "cpu": dist.Backend.GLOO}

    dist.BackendConfig.__init__ = with_both


def _follow_the_program(before: Any) -> None:
    """FSDP moves a model to the accelerator. That is the device once the program has used it,
    has chosen one, or has named its backend."""
    current, choose = torch._C._get_accelerator, torch._C._accelerator_setDeviceIndex
    chosen = set()
    # The one other caller is meant to follow the accelerator, and keeps its first answers.
    torch.get_device_module.cache_clear()
    torch.get_device_module()
    torch.get_device_module(None)
    torch.get_device_module(device=None)

    def set_device_index(index: int) -> None:
        choose(index)
        chosen.add(index)

    def accelerator(check: bool = False) -> Any:
        is_named = dist.is_initialized() and NAME in dist.get_backend()
        return current(check) if chosen or tensors.devices or is_named else before

    torch._C._accelerator_setDeviceIndex, torch._C._get_accelerator = set_device_index, accelerator


def _allow_underscores_in_meshes() -> None:
    """It refuses an index by asking for letters alone. Modules may have imported the function."""
    code = device_mesh.init_device_mesh.__code__
    names = tuple("isidentifier" if name == "isalpha" else name for name in code.co_names)
    device_mesh.init_device_mesh.__code__ = code.replace(co_names=names)


def _create_subgroups_anew() -> None:
    """`new_group` would hand the parent's backend to C++, and ours is in Python."""
    source = distributed_c10d._get_split_source

    def source_if_native(parent: Any, *rest: Any) -> Any:
        return None if isinstance(parent, ProcessGroup) else source(parent, *rest)

    distributed_c10d._get_split_source = source_if_native


def install(alias: str, before: Any) -> None:
    """`before` is what PyTorch's accelerator was without the device."""
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=[alias, "cpu"])
    _serve_groups_without_a_backend(alias)
    _follow_the_program(before)
    _allow_underscores_in_meshes()
    _create_subgroups_anew()
