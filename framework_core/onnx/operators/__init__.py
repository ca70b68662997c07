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
    packed,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    sequences,
    shaping,
    signals,
    windows,
)

_GENERAL = (attention, control, elementwise, indexing, products, random, reductions, sequences)
_LAYERS = (detection, normalization, recurrent, resampling, shaping, signals, windows)
_MICROSOFT = (decoders, encoders, fused, microsoft, nbits)
#: These take sequences and packed tensors as they are.
_GENERIC = {*control.LOWERINGS, *sequences.LOWERINGS, "Identity", "Shape", "Size"}

OPERATORS = {
    kind: packed.ExtendedOperator(lowering, kind)
    if kind in packed.EXTENSIONS
    else Operator(lowering, kind, takes_any=kind in _GENERIC)
    for family in (*_GENERAL, *_LAYERS, *_MICROSOFT, quantization)
    for kind, lowering in family.LOWERINGS.items()
}
#: For the operators that the onnx package does not know.
SCHEMAS = {name: schema for family in _MICROSOFT for name, schema in family.SCHEMAS.items()}
#: No operator of the standard: it makes a half type float32, and passes any other on.
WIDEN = Operator(lambda ctx, x: ctx.widened(x))
