"""Arrays that users give as inputs: read by NumPy, checked, and converted to an input's dtype."""

import tokenize

import numpy as np

from device_sdk.host import DType, HostArray, InvalidArgumentError, dtypes, files

#: What NumPy raises for a damaged .npy file, whose header it evaluates as a Python literal.
DAMAGE = (
    ValueError,
    tokenize.TokenError,
    SyntaxError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
    MemoryError,
)


def check_dtype(dtype: DType, what: str) -> None:
    if dtype.hasobject:
        raise InvalidArgumentError(
            f"{what} holds pickled objects, which are never loaded. Save one array of numbers, "
            "whose rows have equal shapes"
        )
    if dtype.kind not in "biufc":
        hint = ". The format has no bfloat16: save float32" * (dtype == "V2")
        raise InvalidArgumentError(f"{what} holds {dtype!s:.80}, not numbers{hint}")


def read(path: str) -> HostArray:
    """The array in an .npy file, in this machine's byte order."""
    try:
        with files.expanded(path).open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                raise ValueError("it is an .npz archive. Save each input with numpy.save")
            values = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise ValueError("it has more bytes than its array needs")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except DAMAGE as error:
        raise InvalidArgumentError(
            f"{path} is not a whole .npy file of numbers: {error!s:.300}"
        ) from None
    check_dtype(values.dtype, path)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def convert(given: HostArray, dtype: DType) -> tuple[HostArray, HostArray]:
    """A user's array in an input's dtype, and where its values have survived.

    A float may be rounded to another float, but not overflow. Anything else must keep its value.
    """
    values = dtypes.convert(given, dtype)
    if given.dtype == dtype:
        return values, np.ones(given.shape, bool)
    if given.dtype.kind in "biu" or dtype not in dtypes.INEXACT:
        # A long double holds every integer of 64 bits.
        return values, np.asarray(dtypes.widen(values).real.astype(np.longdouble) == given)
    kept = np.isfinite(values) == np.isfinite(given)
    if given.dtype.kind == "c" and dtype not in dtypes.COMPLEX:
        kept &= given.imag == 0
    return values, np.asarray(kept)
