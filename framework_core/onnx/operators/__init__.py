"""The ONNX operators that are lowered to the catalogue's ops, one family in each file."""

from framework_core.onnx.context import Operator
from framework_core.onnx.operators import (
    attention,
    control,
    decoders,
    elementwise,
    indexing,
    microsoft,
    nbits,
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
_LAYERS = (decoders, normalization, recurrent, resampling, shaping, windows)
_QUANTIZED = (microsoft, nbits, quantization)

OPERATORS = {
    kind: Operator(lowering)
    for family in (*_GENERAL, *_LAYERS, *_QUANTIZED)
    for kind, lowering in family.LOWERINGS.items()
}
#: For the operators that the onnx package does not know.
SCHEMAS = decoders.SCHEMAS | microsoft.SCHEMAS | nbits.SCHEMAS
#: No operator of the standard: it makes a half type float32, and passes any other on.
WIDEN = Operator(lambda ctx, x: ctx.widened(x))
