"""What a wrong result suggests about its cause, and how values are shown."""

from collections.abc import Mapping

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import HostArray
from device_sdk.verify.compare import Mismatch

BY_LAYOUT = {
    "far": "an offset is cut to 32 bits",
    "aliased": "the output overwrites an input that is still needed",
    "scalars": "a host scalar is mangled, or kept from an earlier launch",
    "offset": "an offset is ignored, or another operand's is used",
    "misaligned": "an offset that is not aligned is mishandled",
    "reversed": "negative strides are mishandled",
    "broadcast": "zero strides are mishandled",
    "compact": "zero strides are mishandled",
    "singles": "an operand of one element is mishandled",
    "uneven": "a path for aligned operands overlooks the offset of one",
    "shared": "operands that share an allocation are confused",
    "mirrored": "operands that share an allocation are confused",
    "mirrored twins": "a tensor that is given with its own transpose is mishandled",
    "twins": "one tensor that is given twice is mishandled",
    "spread": "a stride or an offset overflows a narrow field",
    "distant": "a stride or an offset overflows a narrow field",
}
BY_STRIDES = "strides are ignored or misapplied"
_WHOLE, _LISTED = 48, 8  # the most elements of an array that is shown whole; and of a list


def by_damage(message: str) -> str:
    """For what `Guarded.inspect` has found."""
    return "an input is overwritten" if "changed" in message else "a stray write"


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
    return np.array2string(shown, separator=", ", threshold=_WHOLE, edgeitems=3, max_line_width=96)


@np.errstate(all="ignore")
def wrong_elements(mismatch: Mismatch, operands: Mapping[str, object]) -> str:
    """The first few, the worst and the last, which `show` may leave out or round to look right.

    Beside each stand the elements of those operands that have the result's shape.
    """
    wrong, actual, expected = mismatch.wrong, mismatch.actual, mismatch.expected
    actual = actual.view(np.uint8) if actual.dtype == bool else actual
    places = np.flatnonzero(wrong)
    errors = np.abs(actual[wrong].astype(np.complex128) - expected[wrong].astype(np.complex128))
    chosen = sorted({*places[: _LISTED - 2], places[np.argmax(errors)], places[-1]})
    along_axes = np.nonzero(wrong) if wrong.ndim else ()
    box = ", ".join(f"{along.min()}:{along.max() + 1}" for along in along_axes)
    within = f", which lie within [{box}]" if box else ""
    lines = [f"{len(chosen)} of the {len(places)} wrong elements{within}:"]
    alike = {
        name: x
        for name, x in operands.items()
        if isinstance(x, np.ndarray) and x.shape == wrong.shape
    }
    for place in chosen:
        index = tuple(map(int, np.unravel_index(place, wrong.shape)))
        given = "".join(f"; {name} is {x[index]!s}" for name, x in [*alike.items()][:_LISTED])
        lines.append(f"  {list(index)} is {actual[index]!s}, expected {expected[index]!s}{given}")
    return "\n".join(lines)
