"""The strides that `torch.compile` has planned for a value, which the code after it relies on."""

from typing import Any, NamedTuple

import torch

from device_sdk.host import Shape
from framework_core.bridges.torch import memory_order


class Planned(NamedTuple):
    order: Shape
    fixed: Shape | None  # unless they depend on the sizes

    def strides(self, shape: Shape) -> Shape:
        return self.fixed or memory_order.dense_strides(shape, self.order)


def _hint(size: Any) -> Any:
    """What a symbolic size was in the traced call, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def planned(example: Any) -> Planned | None:
    """None for anything but a tensor that is known to be dense and at its storage's start."""
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return None
    shape, strides = tuple(map(_hint, example.shape)), tuple(map(_hint, example.stride()))
    if None in shape or None in strides or _hint(example.storage_offset()) != 0:
        return None
    order = memory_order.of_strides(shape, strides)
    if not memory_order.are_equivalent(shape, strides, memory_order.dense_strides(shape, order)):
        return None
    is_fixed = all(type(n) is int for n in (*example.shape, *example.stride()))
    return Planned(order, strides if is_fixed else None)
