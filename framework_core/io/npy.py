"""NumPy's .npy format. A header is checked against the file's size before anything is allocated."""

import io
import math
import os
import tokenize
import warnings
from typing import IO, NamedTuple

import numpy as np

from device_sdk.host import DType, HostArray, InvalidArgumentError, Shape, dtypes, files

_HEADER_LIMIT = 10_000  # NumPy's own
_MAX_RANK = 64  # likewise


class Header(NamedTuple):
    dtype: DType
    shape: Shape
    fortran: bool
    start: int  # of the values

    def shaped(self, flat: HostArray) -> HostArray:
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def _parsed(stream: IO[bytes]) -> Header:
    npy = np.lib.format
    version = npy.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its format has the unknown version {version[0]}.{version[1]}")
    field = stream.read(2 if version == (1, 0) else 4)
    if (length := int.from_bytes(field, "little")) > _HEADER_LIMIT:
        raise ValueError(f"its header has {length} bytes, and the limit is {_HEADER_LIMIT}")
    # Version 3 differs from 2 only in the names of a record's fields.
    parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    text = io.BytesIO(field + stream.read(length))
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = parse(text)
    except (
        ValueError, tokenize.TokenError, SyntaxError, TypeError, LookupError, OverflowError,
        RecursionError, MemoryError,
    ):  # fmt: skip
        raise ValueError("its header cannot be read") from None
    return Header(dtype, shape, fortran, stream.tell())


def header(stream: IO[bytes], size: int, what: str) -> Header:
    """Of a stream of `size` bytes, which `what` names. Damage is a plain ValueError."""
    found = dtype, shape, _, start = _parsed(stream)
    if dtype.hasobject:
        raise InvalidArgumentError(
            f"{what} holds pickled objects, which are never loaded. Save one array of numbers, "
            "whose rows have equal shapes"
        )
    if dtype.kind not in "biufc":
        hint = ". The format has no bfloat16: save float32" * (dtype == "V2")
        raise InvalidArgumentError(f"{what} holds {dtype!s:.80}, not numbers{hint}")
    plausible = len(shape) <= _MAX_RANK and all(type(n) is int and n >= 0 for n in shape)
    if not plausible or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError("its shape is impossible")
    if start + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"its {size} bytes do not suit {dtype}{list(shape)}")
    return found


def read(path: str) -> HostArray:
    """In this machine's byte order."""
    try:
        with files.expanded(path).open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                raise ValueError("it is an .npz archive. Save each input with numpy.save")
            found = header(file, os.fstat(file.fileno()).st_size, path)
            values = found.shaped(np.fromfile(file, found.dtype, math.prod(found.shape)))
    except InvalidArgumentError:
        raise
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{path} is not a whole .npy file of numbers: {error}") from None
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def fitted(given: HostArray, dtype: DType) -> tuple[HostArray, HostArray]:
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
