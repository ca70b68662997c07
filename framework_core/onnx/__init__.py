"""Runs ONNX models on any device. It needs the `onnx` extra."""

from importlib.util import find_spec

from device_sdk.host import UnsupportedError


class _MissingExtraError(UnsupportedError, ImportError):
    pass


if find_spec("onnx") is None:
    raise _MissingExtraError('ONNX needs the "onnx" extra of device-sdk: pip install ".[onnx]"')

from framework_core.onnx.graph import TensorSpec  # noqa: E402
from framework_core.onnx.model import Model, load  # noqa: E402
from framework_core.onnx.packed import PackedTensor  # noqa: E402
from framework_core.onnx.specs import OptionalSpec, SequenceSpec  # noqa: E402

__all__ = ["Model", "OptionalSpec", "PackedTensor", "SequenceSpec", "TensorSpec", "load"]
