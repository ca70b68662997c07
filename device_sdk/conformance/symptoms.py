"""What a wrong result suggests about its cause, and how values are shown."""

import numpy as np

from device_sdk import dtypes
from device_sdk.conformance.compare import Mismatch
from device_sdk.dtypes import HostArray

BY_LAYOUT = {
    "far": "an offset is cut to 32 bits",
    "aliased": "the output overwrites an input that is still needed",
    "scalars": "a host scalar is mangled",
    "offset": "an offset is ignored, or another operand's is used",
    "misaligned": "an offset that is not aligned is mishandled",
    "reversed": "negative strides are mishandled",
    "broadcast": "zero strides are mishandled",
}
BY_STRIDES = "strides are ignored or misapplied"


@np.errstate(all="ignore")
def by_values(mismatch: Mismatch, poison: int, *, plain: bool) -> str:
    """`plain` says that the inputs were of ordinary magnitudes."""
    actual = np.ascontiguousarray(mismatch.actual[mismatch.wrong])
    if (actual.view(np.uint8) == poison).all():
        return "elements are left unwritten (a tail or a partial tile?), or old contents leak in"
    wide, expected = dtypes.widen(actual), dtypes.widen(mismatch.expected[mismatch.wrong])
    if actual.dtype not in dtypes.INEXACT:
        large = np.abs(expected.astype(np.float64)).min() > 2**24
        return "integers pass through a float, or are narrowed" if large else ""
    if np.isnan(expected).all():
        return "NaN is dropped"
    if np.isfinite(expected).all() and not np.isfinite(wide).any():
        return "it reads outside an input, or reads the output" if plain else "a step overflows"
    if (wide == expected).all():
        return "the sign of zero is lost"
    if (wide == 0).all() and (np.abs(expected) < float(dtypes.finfo(actual.dtype).tiny)).all():
        return "subnormals are flushed, which the device does not declare"
    if (np.abs(wide - expected) <= 0.05 * np.abs(expected)).all():
        return "precision is lost: a narrow accumulator, cancellation or a coarse approximation"
    return ""


def show(values: HostArray) -> str:
    shown = dtypes.convert(values, dtypes.float32) if values.dtype == dtypes.bfloat16 else values
    return np.array2string(shown, separator=", ", threshold=48, edgeitems=3, max_line_width=96)
