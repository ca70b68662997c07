"""The one method of PyTorch's storages that reads through the pointer whatever the device."""

from typing import Any

import torch

from framework_core.bridges.torch import tensors

_on_cpu = torch._C.StorageBase._byteswap


def _byteswap(storage: Any, element_size: int) -> None:
    copy = storage.cpu() if tensors.is_ours(storage) else storage
    _on_cpu(copy, element_size)
    if copy is not storage:
        storage.copy_(copy)


def install() -> None:
    torch.UntypedStorage._byteswap = _byteswap
