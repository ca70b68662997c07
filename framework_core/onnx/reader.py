"""Reads an ONNX file, and the tensors in it and beside it.

Nothing is mapped into memory, so a file that changes later cannot touch what was read from it.
"""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from device_sdk.host import (
    DType,
    DTypeError,
    HostArray,
    InvalidArgumentError,
    Layout,
    Shape,
    UnsupportedError,
    dtypes,
    files,
)
from framework_core.onnx.lazy_loading import LazyReader
from framework_core.onnx.packed import BITS, byte_count, packed_bytes, unpacked_array

ModelLike = str | os.PathLike[str] | onnx.ModelProto

_LIMIT = 2**31  # bytes of a protobuf message
_PIECE = 2**20  # bytes that are read at a time
#: A small file must not unfold into any amount of memory. So sparse tensors and those in files may
#: take so many times the bytes that are stored for them, and all together `_SPARE` bytes more.
_SPARSE_GROWTH, _FILE_GROWTH, _SPARE = 1024, 8, 2**28
_TYPE_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}


def _refuse_pointer(file: Path, head: bytes, expected: str) -> None:
    if head.decode("utf-8-sig", "replace").startswith("version https://git-lfs"):
        raise InvalidArgumentError(
            f"{file} is a Git LFS pointer, not {expected}: run `git lfs pull`"
        )


def dtype_of(element_type: int, what: str) -> DType:
    if _TYPE_NAMES.get(element_type, "UNDEFINED") == "UNDEFINED":
        raise InvalidArgumentError(f"{what} has no known type: the model is damaged or too new")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype not in dtypes.ALL and dtype not in BITS:
        raise UnsupportedError(f"{what} has the unsupported type {_TYPE_NAMES[element_type]}")
    return dtype


def confined(model: Path, location: str) -> Path:
    """If the model is a link, as in a download cache, its target's folder is its folder too."""
    parts = PureWindowsPath(location)  # which knows both separators
    if not (parts.anchor or ".." in parts.parts):
        file = Path(os.path.realpath(model.parent.joinpath(*parts.parts)))
        if any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
            return file
    raise InvalidArgumentError(f"{location!r} leads out of the model's folder")


def read_pieces(stream: BinaryIO, span: range, dtype: DType) -> Iterator[HostArray]:
    """Each is overwritten by the next."""
    buffer = np.empty(min(len(span), _PIECE), np.uint8)
    for start in span[::_PIECE]:
        piece = buffer[: span.stop - start]
        try:
            stream.seek(start)
            count = stream.readinto(piece)  # type: ignore[attr-defined]
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {stream.name}: {error.strerror}") from None
        if count != len(piece):
            raise InvalidArgumentError(f"{stream.name} changed while it was read")
        yield piece != 0 if dtype == dtypes.bool_ else piece if dtype in BITS else piece.view(dtype)


def _external_pieces(file: Path, span: range, dtype: DType) -> Iterator[HostArray]:
    with _unchanged(file) as (stream, _):
        yield from read_pieces(stream, span, dtype)


@contextlib.contextmanager
def _unchanged(file: Path) -> Iterator[tuple[BinaryIO, int]]:
    """An open file, and its size. To replace it meanwhile is harmless, and to write it an error."""
    with contextlib.ExitStack() as stack:
        try:
            if file.exists() and not file.is_file():  # a pipe or a device might never end
                raise InvalidArgumentError(f"cannot read {file}: it is not a regular file")
            stream = stack.enter_context(file.open("rb"))
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
        before = os.fstat(stream.fileno())
        yield stream, before.st_size
        after = os.fstat(stream.fileno())
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise InvalidArgumentError(f"{file} changed while it was read")


class Contents(NamedTuple):
    """A tensor's elements in flat pieces, which can be gone through once.

    Those of a packed type are its bytes.
    """

    dtype: DType
    shape: Shape
    pieces: Iterable[HostArray]

    @classmethod
    def of(cls, values: HostArray) -> "Contents":
        flat = packed_bytes(values) if values.dtype in BITS else values.reshape(-1)
        step = _PIECE // values.itemsize
        return cls(values.dtype, values.shape, (flat[i:][:step] for i in range(0, flat.size, step)))

    def stored(self) -> "Contents":
        """With the type and the shape that it has on a device."""
        if self.dtype not in BITS:
            return self
        return Contents(np.dtype(np.uint8), (byte_count(self.dtype, self.shape),), self.pieces)

    def array(self) -> HostArray:
        if self.dtype in BITS:
            return unpacked_array(self.stored().array(), self.dtype, self.shape)
        values, start = np.empty(math.prod(self.shape), self.dtype), 0
        for piece in self.pieces:
            values[start : start + piece.size] = piece
            start += piece.size
        return values.reshape(self.shape)


def _checked_shape(dims: Iterable[int], dtype: DType, what: str) -> Shape:
    shape = tuple(dims)
    if any(n < 0 for n in shape):
        raise InvalidArgumentError(f"{what} is damaged: an extent is negative")
    try:
        Layout(np.dtype(np.uint8) if dtype in BITS else dtype, tuple(n or 1 for n in shape))
    except (InvalidArgumentError, UnsupportedError) as error:
        raise type(error)(f"{what} has an impossible shape: {error}") from None
    return shape


class Source:
    """Reads the tensors of one model. `path` is its file, if it has one."""

    def __init__(self, path: Path | None = None, lazy_reader: LazyReader | None = None) -> None:
        self._path, self._lazy_reader, self._spare = path, lazy_reader, _SPARE
        self._spare += _FILE_GROWTH * lazy_reader.size if lazy_reader else 0
        self._files: set[Path] = set()  # of external data, so far

    def contents(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Contents:
        if isinstance(tensor, onnx.SparseTensorProto):
            return Contents.of(self._dense(tensor))
        what = f"the tensor {tensor.name!r}"
        dtype = dtype_of(tensor.data_type, what)
        shape = _checked_shape(tensor.dims, dtype, what)
        length = byte_count(dtype, shape)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if self._path is None:
                raise InvalidArgumentError(f"{what} is external: load the model by its path")
            try:
                file, span = self._external(tensor, length, self._path)
            except (OSError, ValueError) as error:
                message = f"cannot read the external data of {what}: {error}"
                raise InvalidArgumentError(message) from None
            self._spend(length, what)
            return Contents(dtype, shape, _external_pieces(file, span, dtype))
        if self._lazy_reader and (inside := self._lazy_reader.span(tensor.raw_data)):
            if len(inside) != length or tensor.HasField("segment"):
                raise InvalidArgumentError(
                    f"{what} is damaged: {len(inside)} bytes do not make {dtype}{list(shape)}"
                )
            self._spend(length, what)
            return Contents(dtype, shape, read_pieces(self._lazy_reader.stream, inside, dtype))
        try:
            values = onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgumentError(f"{what} is damaged: {error}") from None
        return Contents.of(np.asarray(values.view("u1") != 0) if dtype == dtypes.bool_ else values)

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> HostArray:
        return self.contents(tensor).array()

    def _spend(self, length: int, what: str) -> None:
        self._spare -= length
        if self._spare < 0:
            raise UnsupportedError(
                f"{what} takes {length:,} bytes, too many for what is stored: sparse tensors may "
                f"grow {_SPARSE_GROWTH} times, a file may be read {_FILE_GROWTH} times, "
                f"and all together may take {_SPARE >> 20} MiB more"
            )

    def _external(self, tensor: onnx.TensorProto, length: int, model: Path) -> tuple[Path, range]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = confined(model, str(entries.get("location", "")))
        offset = int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", length)) != length:
            raise InvalidArgumentError(f"its offset or length does not suit its {length} bytes")
        if not file.is_file():
            raise InvalidArgumentError(f"there is no file {file}")
        size = file.stat().st_size
        if file not in self._files:
            with file.open("rb") as stream:
                _refuse_pointer(file, stream.read(64), "the weights")
            self._files.add(file)
            self._spare += _FILE_GROWTH * size
        if offset + length > size:
            raise InvalidArgumentError(f"{file} ends before byte {offset + length}")
        return file, range(offset, offset + length)

    def _dense(self, sparse: onnx.SparseTensorProto) -> HostArray:
        what = f"the sparse tensor {sparse.values.name!r}"
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        shape = _checked_shape(sparse.dims, values.dtype, what)
        fitting = (values.size,), (values.size, len(shape))
        if values.ndim != 1 or indices.shape not in fitting or indices.dtype.kind != "i":
            raise InvalidArgumentError(f"{what} is damaged: it needs an index for each value")
        self._spare += _SPARSE_GROWTH * values.nbytes
        self._spend(math.prod(shape) * values.itemsize, what)
        dense = np.zeros(shape, values.dtype)
        try:
            flat = indices if indices.ndim == 1 else np.ravel_multi_index((*indices.T,), shape)
            if (flat < 0).any():
                raise IndexError("an index is negative")
            dense.reshape(-1)[flat] = values
        except (ValueError, IndexError) as error:
            raise InvalidArgumentError(f"{what} is damaged: {error}") from None
        return dense


@contextlib.contextmanager
def open_model(model: ModelLike, *, lazy: bool = True) -> Iterator[tuple[onnx.ModelProto, Source]]:
    """Only the source can read a file's external tensors and, with `lazy`, its large ones."""
    if isinstance(model, onnx.ModelProto):
        yield model, Source()
        return
    if not isinstance(model, str | os.PathLike):
        raise DTypeError(f"a model is a path or a ModelProto, not {type(model).__name__}")
    file = files.expanded(model)
    with _unchanged(file) as (stream, size):
        if size >= _LIMIT:
            raise InvalidArgumentError(f"{file} is over 2 GiB: keep its weights as external data")
        lazy_reader = LazyReader(stream, size)
        try:
            _refuse_pointer(file, stream.read(64), "a model")
            stream.seek(0)
            proto = onnx.load_model_from_string(lazy_reader.model() if lazy else stream.read(size))
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
        except DecodeError as error:
            raise InvalidArgumentError(f"{file} is damaged, or is no ONNX model: {error}") from None
        yield proto, Source(file, lazy_reader if lazy else None)


def files_of(model: Path) -> Iterator[Path]:
    """The model's file, and those of its external data, whether or not a run needs them."""
    yield model
    with open_model(model) as (proto, _):
        waiting: list[Message] = [proto]
        while waiting:
            message = waiting.pop()
            if isinstance(message, onnx.TensorProto):
                for entry in message.external_data:
                    if entry.key == "location":
                        yield model.parent.joinpath(*PureWindowsPath(str(entry.value)).parts)
                continue
            for field, value in message.ListFields():
                if field.type == field.TYPE_MESSAGE:
                    waiting += [value] if isinstance(value, Message) else value
