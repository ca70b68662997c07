"""The ONNX operators that are lowered to the catalogue's ops, one family in each file."""

from framework_core.onnx.context import Operator
from framework_core.onnx.operators import (
    attention,
    control,
    elementwise,
    indexing,
    microsoft,
    normalization,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    shaping,
    windows,
)

_GENERAL = (attention, control, elementwise, indexing, products, random, reductions)
_LAYERS = (normalization, recurrent, resampling, shaping, windows)
_QUANTIZED = (microsoft, quantization)

OPERATORS = {
    kind: Operator(lowering)
    for family in (*_GENERAL, *_LAYERS, *_QUANTIZED)
    for kind, lowering in family.LOWERINGS.items()
}
#: No operator of the standard: it makes a half type float32, and passes any other on.
WIDEN = Operator(lambda ctx, x: ctx.widened(x))
