"""Reads an ONNX file, and the tensors and attributes in it."""

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from device_sdk import InvalidArgumentError, UnsupportedError, dtypes
from device_sdk.dtypes import DType, HostArray

_LIMIT = 2**31  # of a protobuf message


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    file = Path(path)
    try:
        if file.stat().st_size >= _LIMIT:
            raise InvalidArgumentError(f"{file} is over 2 GiB: keep its weights as external data")
        data = file.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
    if data[:64].lstrip(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise InvalidArgumentError(f"{file} is a Git LFS pointer, not a model: run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InvalidArgumentError(f"{file} is damaged, or is no ONNX model: {error}") from None
    try:
        onnx.load_external_data_for_model(model, str(file.absolute().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidArgumentError(f"cannot read the external data of {file}: {error}") from None
    return model


def dtype_of(element_type: int, what: str) -> DType:
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    if names.get(element_type, "UNDEFINED") != "UNDEFINED":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        if dtype in dtypes.ALL:
            return dtype
    raise UnsupportedError(f"{what} has the type {names.get(element_type, element_type)}")


def array_of(tensor: onnx.TensorProto) -> HostArray:
    what = f"the tensor {tensor.name!r}"
    dtype_of(tensor.data_type, what)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise InvalidArgumentError(f"{what} is external: load the model by its path")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"{what} is damaged: {error}") from None


def attribute_of(attribute: onnx.AttributeProto) -> Any:
    try:
        value = onnx.helper.get_attribute_value(attribute)
    except ValueError as error:
        raise InvalidArgumentError(f"the attribute {attribute.name!r} is damaged") from error
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
