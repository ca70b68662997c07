"""Reads an ONNX file, and the tensors in it and beside it."""

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from device_sdk import InvalidArgumentError, UnsupportedError, dtypes
from device_sdk.dtypes import DType, HostArray

_LIMIT = 2**31  # bytes of a protobuf message, and of a sparse tensor made dense
_TYPE_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}


def _refuse_pointer(file: Path, head: bytes, expected: str) -> None:
    if head.lstrip(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise InvalidArgumentError(
            f"{file} is a Git LFS pointer, not {expected}: run `git lfs pull`"
        )


def read_model(file: Path) -> onnx.ModelProto:
    """Without its external data."""
    try:
        if file.stat().st_size >= _LIMIT:
            raise InvalidArgumentError(f"{file} is over 2 GiB: keep its weights as external data")
        data = file.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
    _refuse_pointer(file, data[:64], "a model")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InvalidArgumentError(f"{file} is damaged, or is no ONNX model: {error}") from None


def dtype_of(element_type: int, what: str) -> DType:
    if _TYPE_NAMES.get(element_type, "UNDEFINED") == "UNDEFINED":
        raise InvalidArgumentError(f"{what} has no known type: the model is damaged or too new")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype not in dtypes.ALL:
        raise UnsupportedError(f"{what} has the unsupported type {_TYPE_NAMES[element_type]}")
    return dtype


def _confined(model: Path, location: str) -> Path:
    """If the model is a link, as in a download cache, its target's folder is its folder too."""
    parts = PureWindowsPath(location)  # which knows both separators
    if not (parts.anchor or ".." in parts.parts):
        file = Path(os.path.realpath(model.parent.joinpath(*parts.parts)))
        if any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
            return file
    raise InvalidArgumentError(f"{location!r} leads out of the model's folder")


def _external(tensor: onnx.TensorProto, dtype: DType, model: Path) -> HostArray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _confined(model, str(entries.get("location", "")))
    count = math.prod(tensor.dims)
    offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
    if offset < 0 or int(entries.get("length", length)) != length:
        raise InvalidArgumentError(f"its offset or length does not suit its {length} bytes")
    if not file.is_file():
        raise InvalidArgumentError(f"there is no file {file}")
    with file.open("rb") as stream:
        _refuse_pointer(file, stream.read(64), "the weights")
        if offset + length > file.stat().st_size:
            raise InvalidArgumentError(f"{file} ends before byte {offset + length}")
        stream.seek(offset)
        return np.frombuffer(stream.read(length), dtype).reshape(tuple(tensor.dims))


def array_of(tensor: onnx.TensorProto, model: Path | None) -> HostArray:
    """`model` is the file that the tensor comes from, if any."""
    what = f"the tensor {tensor.name!r}"
    dtype = dtype_of(tensor.data_type, what)
    if any(n < 0 for n in tensor.dims):
        raise InvalidArgumentError(f"{what} is damaged: an extent is negative")
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgumentError(f"{what} is damaged: {error}") from None
    if model is None:
        raise InvalidArgumentError(f"{what} is external: load the model by its path")
    try:
        return _external(tensor, dtype, model)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read the external data of {what}: {error}") from None


def dense_array_of(sparse: onnx.SparseTensorProto, model: Path | None) -> HostArray:
    what, shape = f"the sparse tensor {sparse.values.name!r}", tuple(sparse.dims)
    values, indices = array_of(sparse.values, model), array_of(sparse.indices, model)
    if math.prod(shape) * values.itemsize >= _LIMIT:
        raise UnsupportedError(f"{what} is over 2 GiB when it is made dense")
    try:
        dense = np.zeros(shape, values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[(*np.atleast_2d(indices.T),)] = values
    except (ValueError, IndexError) as error:
        raise InvalidArgumentError(f"{what} is damaged: {error}") from None
    return dense
