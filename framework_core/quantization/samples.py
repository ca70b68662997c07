"""Calibration data: checked against a model's inputs, and read a few samples at a time."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from device_sdk.host import (
    DType,
    DTypeError,
    HostArray,
    InvalidArgumentError,
    Shape,
    UnsupportedError,
    dtypes,
    files,
)
from device_sdk.host.arguments import suggestion
from framework_core.io import npy
from framework_core.onnx import TensorSpec
from framework_core.onnx.graph import fits

CalibrationData = str | os.PathLike[str] | Mapping[str, Any]

_CHUNK_BYTES = 2**24
_FORTRAN_LIMIT = 2**30  # bytes of an array that has to be read whole
#: By the format's version. Version 3 differs from 2 only in the names of a record's fields.
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,
}


class _Array(NamedTuple):
    dtype: DType
    shape: Shape
    read: Callable[[int, int], HostArray]  # the samples from a start to a stop


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgumentError, UnsupportedError):
        raise
    except (*files.ZIP_DAMAGE, *npy.DAMAGE, OSError) as error:
        raise InvalidArgumentError(f"{what} is damaged: {error!s:.300}") from None


def _in_memory(name: str, given: Any) -> _Array:
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InvalidArgumentError(f"the samples of {name!r} are no array: {error}") from None
    return _Array(array.dtype, array.shape, lambda start, stop: array[start:stop])


def _member(stream: IO[bytes], size: int, what: str) -> _Array:
    """One .npy file of an archive, which is read in parts. `numpy.load` would read it whole."""
    if (version := np.lib.format.read_magic(stream)) not in _HEADER_READERS:
        raise ValueError(f"its format has the unknown version {version}")
    shape, fortran, dtype = _HEADER_READERS[version](stream)
    npy.check_dtype(dtype, what)
    first, sample_bytes = stream.tell(), math.prod(shape[1:]) * dtype.itemsize
    if min(shape, default=0) < 0 or first + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"its {size} bytes do not suit {dtype}{list(shape)}")
    if fortran and size > _FORTRAN_LIMIT:
        raise UnsupportedError(f"{what} is over 1 GiB in Fortran order: use np.ascontiguousarray")
    if fortran:
        stream.seek(0)
        return _in_memory(what, np.lib.format.read_array(stream, allow_pickle=False))

    def read(start: int, stop: int) -> HostArray:
        with _reading(what):
            if not start:  # all other reads follow on
                stream.seek(0)
                stream.read(first)
            data = stream.read((stop - start) * sample_bytes)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    return _Array(dtype, shape, read)


def _archive(path: Path, stack: contextlib.ExitStack) -> dict[str, _Array]:
    try:
        file = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    if (head := file.read(2)) != b"PK":
        raise InvalidArgumentError(
            f"{path} is {'not an .npz file' if head else 'empty'}. "
            "Write it with numpy.savez(FILE, INPUT=samples)"
        )
    with _reading(str(path)):
        archive = stack.enter_context(files.open_zip(file))
    arrays = {}
    for info in archive.infolist():
        name = info.filename.removesuffix(".npy")
        with _reading(what := f"the array {name!r} of {path}"):
            arrays[name] = _member(stack.enter_context(archive.open(info)), info.file_size, what)
    return arrays


def _check_array(name: str, spec: TensorSpec, array: _Array) -> bool:
    """Returns whether each sample is a whole input, and not one part of a batch."""
    given = TensorSpec(array.dtype, array.shape)
    problem = f"the calibration data for {name!r} is {given}, and the input is {spec}"
    if not math.prod(array.shape):
        raise InvalidArgumentError(f"the calibration data for {name!r} is empty: it is {given}")
    native = array.dtype.newbyteorder("=") if array.dtype.kind in "fiu" else array.dtype
    if spec.dtype in dtypes.FLOATS and native not in dtypes.FLOATS:
        raise DTypeError(f"{problem}. Give floats, scaled as the model expects them")
    if spec.dtype not in dtypes.FLOATS and native.kind not in "biu":
        raise DTypeError(f"{problem}. Give integers")
    if array.shape and fits(spec, array.shape, start=1):
        return False
    if array.shape and fits(spec, array.shape[1:]):
        return True
    raise InvalidArgumentError(f"{problem}. Its first axis must count the samples")


class Samples:
    """`source` is an .npz file, which stays open until `stack` closes, or arrays by name."""

    def __init__(
        self, source: CalibrationData, specs: Mapping[str, TensorSpec], stack: contextlib.ExitStack
    ) -> None:
        if isinstance(source, str | os.PathLike):
            arrays = _archive(files.expanded(source), stack)
        elif isinstance(source, Mapping):
            with _reading("the calibration data"):
                arrays = {name: _in_memory(name, x) for name, x in source.items()}
        else:
            raise DTypeError(
                f"calibration data is a path or a dict of arrays, not {type(source).__name__}"
            )
        if list(arrays) == ["arr_0"] and len(specs) == 1:  # numpy.savez was given no name
            arrays = dict(zip(specs, arrays.values(), strict=True))
        for name in (name for name in arrays if name not in specs):
            raise InvalidArgumentError(
                f"the calibration data has an array {name!r}, and the model no such input. "
                f"{suggestion(str(name), specs)}"
            )
        if missing := [f"{name} ({spec})" for name, spec in specs.items() if name not in arrays]:
            state = "lacks" if arrays else "is empty. It needs"
            raise InvalidArgumentError(f"the calibration data {state} {', '.join(missing)}")
        self._arrays, self._specs = arrays, specs
        self._whole = {name for name, x in arrays.items() if _check_array(name, specs[name], x)}
        counts = {name: array.shape[0] for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InvalidArgumentError(f"the numbers of calibration samples differ: {listed}")
        self.count = max(counts.values())
        #: The size that every batch must have, if there is one.
        self.fixed_batch = self._fixed_batch()
        for name, array in arrays.items():
            step = max(_CHUNK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize), 1)
            for start in range(0, self.count, step):
                self._read(name, start, step)

    def _fixed_batch(self) -> int | None:
        sizes = {
            name: 1 if name in self._whole else (spec.shape or (None,))[0]
            for name, spec in self._specs.items()
        }
        fixed = {n for n in sizes.values() if isinstance(n, int)}
        if len(fixed) > 1 or 0 in fixed:
            listed = ", ".join(f"{name} is {spec}" for name, spec in self._specs.items())
            raise InvalidArgumentError(
                f"the inputs have no batch axis in common ({listed}). Give each array one more "
                "axis in front, so that a sample is a whole input"
            )
        return next(iter(fixed), None)

    def _read(self, name: str, start: int, count: int) -> HostArray:
        """In the input's dtype."""
        given = self._arrays[name].read(start, min(start + count, self.count))
        dtype = self._specs[name].dtype
        values, valid = npy.convert(given, dtype)
        valid &= np.isfinite(given)
        if not valid.all():
            where = np.unravel_index(np.argmin(valid), valid.shape)
            problem = f"does not fit {dtype}" if np.isfinite(given[where]) else "is not finite"
            raise InvalidArgumentError(
                f"calibration sample {start + where[0]} of {name!r} holds {given[where]}, "
                f"which {problem}"
            )
        return values

    def batches(self, size: int) -> Iterator[tuple[range, dict[str, HostArray]]]:
        """The samples' numbers and the inputs. A short batch of a fixed size repeats samples."""
        size = self.fixed_batch or size
        for start in range(0, self.count, size):
            feed = {}
            for name in self._arrays:
                batch = self._read(name, start, size)
                if self.fixed_batch and len(batch) < size:
                    batch = batch[np.arange(size) % len(batch)]
                feed[name] = batch[0, ...] if name in self._whole else batch
            yield range(start, min(start + size, self.count)), feed
