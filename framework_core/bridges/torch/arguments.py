"""An ATen op's arguments, as a lowering takes them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from device_sdk.host import dtypes
from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.ops.table import Declined


def overload(name: str) -> Any:
    """`aten.add.Tensor` for "add.Tensor"."""
    packet, _, which = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), which or "default")


def composite(name: str, *given: Any) -> Any:
    """Calls the kernel that PyTorch has made of other ops, where the bridge has put its own."""
    return overload(name)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *given)


def is_dispatched(op: Any) -> bool:
    """Some overloads exist in TorchScript alone."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def has_kernel(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@functools.cache
def _parameters(op: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((x.name, x.default_value) for x in op._schema.arguments)


def bound(op: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """Every argument, in the schema's order."""
    return [*given, *(keywords.get(*parameter) for parameter in _parameters(op)[len(given) :])]


def translated(x: Any) -> Any:
    """Anything but a tensor or a list."""
    if isinstance(x, torch.dtype):
        dtype = tensors.DTYPES.get(x)
        if dtype is None or dtype in dtypes.COMPLEX:
            raise Declined(f"the bridge does not compute in {x}")
        return dtype
    if isinstance(x, complex):
        raise Declined("the bridge does not compute with complex numbers")
    return x


def mixed(*devices: Any) -> RuntimeError:
    listed = " and ".join(map(str, devices))
    return RuntimeError(f"Expected all tensors to be on the same device, but found {listed}")
