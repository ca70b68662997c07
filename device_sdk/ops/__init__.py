"""The op catalogue."""

from device_sdk.ops import (
    attention,
    convolution,
    elementwise,
    gating,
    grouped_attention,
    indexing,
    integer_products,
    movement,
    nbits,
    normalization,
    pooling,
    products,
    quantization,
    reductions,
    rotary,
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
    nbits,
    rotary,
    gating,
    grouped_attention,
)

CATALOGUE: dict[str, OpDef] = {op.name: op for family in _FAMILIES for op in family.OPS}

#: The set of primitives is fixed: a plugin that has them all never needs another kernel.
PRIMITIVES_VERSION = 1
PRIMITIVES = tuple(name for name, op in CATALOGUE.items() if op.kind == "primitive")
