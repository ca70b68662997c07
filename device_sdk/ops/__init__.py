"""The op catalogue."""

from device_sdk.ops import (
    attention,
    convolution,
    elementwise,
    indexing,
    integer_products,
    movement,
    normalization,
    pooling,
    products,
    quantization,
    reductions,
    special,
    training,
)
from device_sdk.ops.definition import OpDef

_FAMILIES = (
    movement,
    elementwise,
    reductions,
    indexing,
    products,
    attention,
    normalization,
    convolution,
    pooling,
    special,
    training,
    quantization,
    integer_products,
)

CATALOGUE: dict[str, OpDef] = {op.name: op for family in _FAMILIES for op in family.OPS}

#: The set of primitives is fixed: a plugin that has them all never needs another kernel.
PRIMITIVES_VERSION = 1
PRIMITIVES = tuple(name for name, op in CATALOGUE.items() if op.kind == "primitive")
