"""The ONNX operators that are lowered to the catalogue's ops, one family in each file."""

from framework_core.onnx.context import Operator
from framework_core.onnx.operators import (
    attention,
    control,
    decoders,
    detection,
    elementwise,
    encoders,
    fused,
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
    signals,
    windows,
)

_GENERAL = (attention, control, elementwise, indexing, products, random, reductions, signals)
_LAYERS = (detection, normalization, recurrent, resampling, shaping, windows)
_MICROSOFT = (decoders, encoders, fused, microsoft, nbits)

OPERATORS = {
    kind: Operator(lowering, kind)
    for family in (*_GENERAL, *_LAYERS, *_MICROSOFT, quantization)
    for kind, lowering in family.LOWERINGS.items()
}
#: For the operators that the onnx package does not know.
SCHEMAS = {name: schema for family in _MICROSOFT for name, schema in family.SCHEMAS.items()}
#: No operator of the standard: it makes a half type float32, and passes any other on.
WIDEN = Operator(lambda ctx, x: ctx.widened(x))
