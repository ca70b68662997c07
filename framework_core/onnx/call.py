"""What an operator's implementation works with.

A value is a tensor, or a small NumPy array that is known on the host: a shape, an axis or a
constant. Arithmetic on those stays on the host, so that it never makes the device wait.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import framework_core as fc
from device_sdk import Device
from device_sdk.dtypes import HostArray
from device_sdk.ops import CATALOGUE
from framework_core.tensor import Tensor, ops

Value: TypeAlias = Tensor | HostArray
#: The most elements that a value may have and still stay on the host.
HOST_LIMIT = 64


@dataclass(frozen=True)
class Call:
    """One node."""

    device: Device
    opset: int
    attributes: Mapping[str, Any]
    output_count: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def ints(self, value: Value | None, attribute: str = "") -> tuple[int, ...] | None:
        """An input's integers. Older opsets give them as `attribute` instead."""
        listed = self.get(attribute) if value is None else np.asarray(value).reshape(-1).tolist()
        return None if listed is None else tuple(listed)

    def tensor(self, value: Value) -> Tensor:
        return value if isinstance(value, Tensor) else fc.asarray(value, device=self.device)

    def op(self, name: str, *operands: Any, **keywords: Any) -> Any:
        """A catalogue op: on the device if any operand is there, else on the host."""
        definition = CATALOGUE[name]
        on_device = {x.dtype for x in operands if isinstance(x, Tensor)}
        if not on_device:
            return definition.evaluate(*operands, **keywords)[0]
        given = list(operands)
        for i, (x, spec) in enumerate(zip(operands, definition.inputs, strict=False)):
            if isinstance(x, np.ndarray):
                scalar = spec.scalar and x.ndim == 0 and x.dtype in on_device and name != "where"
                given[i] = x.item() if scalar else self.tensor(x)
        return getattr(ops, name)(*given, **keywords)

    def cast(self, x: Value, dtype: Any) -> Any:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)


def namespace(x: Value) -> Any:
    """The Array API functions for a value."""
    return fc if isinstance(x, Tensor) else np


#: Takes the call and the node's inputs, absent ones as None. Returns a value, or a tuple of them.
Operator: TypeAlias = Callable[..., Any]
