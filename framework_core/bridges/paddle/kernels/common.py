"""What the kernels' lowerings share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk.host import DType, dtypes
from framework_core import random
from framework_core.array_api.manipulation import moveaxis
from framework_core.autograd import rules
from framework_core.bridges.paddle.kernels.table import Outs
from framework_core.core.tensor import Tensor, op

Ints = tuple[int, ...]


class KeyedGenerator(random.Generator):
    """One kernel's sequence. In a graph the key is an input, of which Python can read nothing."""

    def __init__(self, key: int) -> None:
        self.key, self.counter = key % 2**64 if type(key) is int else key, 0

    def _reserve(self, blocks: int) -> tuple[int, int]:
        self.counter += blocks
        return self.key, self.counter - blocks


def backward(
    name: str, g: Tensor, operands: Sequence[Any], outs: Outs = (None,), **keywords: Any
) -> list[Tensor | None]:
    """By the catalogue op's gradient rule, the gradient of each operand that `outs` wants.

    The keyword `out` is the op's result, for a rule that reads it.
    """
    out = keywords.pop("out", None)
    wanted = [i for i, x in enumerate(outs) if x is not False and operands[i] is not None]
    found = dict(
        zip(wanted, rules.gradients(name, g, operands, keywords, out, wanted), strict=True)
    )
    return [found.get(i) for i in range(len(outs))]


def number(value: Any, dtype: DType) -> Any:
    """A Python number, converted as C++ would convert it to the dtype."""
    if dtype in dtypes.INEXACT:
        return value
    with np.errstate(invalid="ignore"):
        return np.array(value).astype(dtype).item()


def dense(x: Tensor) -> Tensor:
    return x if x._layout.contiguous else op.copy(x)


def channels_first(x: Tensor, order: str) -> Tensor:
    return moveaxis(x, -1, 1) if order.endswith("C") and x.ndim > 2 else x


def in_order(x: Any, order: str) -> Any:
    """Undoes `channels_first`, for a tensor or None."""
    return moveaxis(x, 1, -1) if x is not None and order.endswith("C") and x.ndim > 2 else x
