"""What stands for the operands of a program that is being planned."""

from dataclasses import dataclass
from typing import Any, NamedTuple, final

from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.symbolic.integers import common_factor, same

#: How two views of one allocation can overlap.
IDENTICAL, OVERLAPPING = 1, 2


class Scalar(NamedTuple):
    """A Python scalar whose dtype no rule has fixed yet."""

    kind: type
    argument: int = -1  # its position in the call, or -1 for a constant
    value: Any = None


@final
@dataclass(slots=True, eq=False)
class Value:
    """A view of a slot (device memory) or of a cell (a host scalar). Decompositions see these."""

    layout: Layout
    slot: int = -1
    cell: int = -1
    offset: int = 0  # in bytes, from the slot's first element
    base_alignment: int = 0  # of that element's offset; 0 if the offset is 0
    constant: bool = False

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_scalar(self) -> bool:
        return self.cell >= 0

    @property
    def alignment(self) -> int:
        """A power of two that divides the offset in the allocation, or 0 if that offset is 0."""
        bits = self.base_alignment | common_factor(self.offset)
        return bits & -bits

    def place(self) -> tuple[int, int, int, Layout]:
        return self.slot, self.cell, self.offset, self.layout

    def shows(self, other: "Value") -> bool:
        """Whether both have the same layout and offset, whatever their symbols are."""
        return self.layout == other.layout and same(self.offset, other.offset)

    def viewed(self, layout: Layout, shift: int = 0) -> "Value":
        offset = self.offset + shift
        return Value(layout, self.slot, self.cell, offset, self.base_alignment, self.constant)

    def reshape(self, shape: Shape) -> "Value":
        layout = views.reshape(self.layout, shape)
        if layout is None:
            raise InvalidArgumentError(f"{self.layout} must be copied before it is reshaped")
        return self.viewed(layout)

    def permute(self, axes: Shape) -> "Value":
        return self.viewed(views.permute(self.layout, axes))

    def broadcast_to(self, shape: Shape) -> "Value":
        return self.viewed(views.broadcast_to(self.layout, shape))

    def __getitem__(self, key: Any) -> "Value":
        return self.viewed(*views.index(self.layout, key))
