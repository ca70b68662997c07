"""Frozen copies of parameters, which a plugin may keep in a layout of its own between calls."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.arguments import overload
from framework_core.core.tensor import Tensor, op

_TRANSPOSES = {overload(name) for name in ("t", "permute", "transpose.int")}
#: Where each op takes its weight.
_POSITIONS = {overload("mm"): 1, overload("addmm"): 2, overload("convolution"): 1}


class _Copy(NamedTuple):
    source: Tensor  # which keeps its block's identity from being used again
    state: tuple[Any, ...]
    frozen: Tensor


#: By storage, so that they go when a model is deleted or leaves the device.
_copies = WeakIdKeyDictionary()


def is_weight(node: Any) -> bool:
    """Whether the graph uses this value as the weight of products and convolutions alone."""
    return bool(node.users) and all(
        is_weight(user)
        if user.target in _TRANSPOSES
        else user.target in _POSITIONS and user.args[_POSITIONS[user.target]] is node
        for user in node.users
    )


def frozen(parameter: Any) -> Tensor:
    """The host counts every write to a block. PyTorch's version misses those through `.data`."""
    source = tensors.borrow(parameter)
    if not isinstance(parameter, torch.nn.Parameter) or not source._layout.contiguous:
        return source
    known: dict[Any, _Copy] = _copies.setdefault(parameter.untyped_storage(), {})
    place, state = (source._offset, source._layout), (source._block, source._writes)
    copy = known.get(place)
    if copy is None or copy.state != state:
        copy = _Copy(source, state, op.copy(source))
        copy.frozen._freeze()
        known[place] = copy
    return copy.frozen
