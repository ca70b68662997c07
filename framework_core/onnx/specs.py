"""The types that a model states for its inputs and outputs."""

from dataclasses import dataclass

import onnx

from device_sdk.host import UnsupportedError
from framework_core.lowering.checks import require
from framework_core.onnx import reader
from framework_core.onnx.graph import TensorSpec
from framework_core.onnx.packed import BITS


@dataclass(frozen=True)
class SequenceSpec:
    """An input that is a list of tensors."""

    element: TensorSpec

    def __str__(self) -> str:
        return f"a sequence of {self.element}"


@dataclass(frozen=True)
class OptionalSpec:
    """An input that may be None, or be left out."""

    element: TensorSpec | SequenceSpec

    def __str__(self) -> str:
        return f"{self.element} or None"


Spec = TensorSpec | SequenceSpec | OptionalSpec


def _tensor(given: onnx.TypeProto, what: str) -> TensorSpec:
    if not given.HasField("tensor_type"):
        raise UnsupportedError(f"{what} is not a tensor")
    kind = given.tensor_type
    extents = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.shape.dim
    )
    damaged = [name for name in extents if isinstance(name, bytes)]
    require(not damaged, f"{what} has damaged names of axes, which are not UTF-8: {damaged}")
    dtype = reader.dtype_of(kind.elem_type, what)
    return TensorSpec(dtype, extents if kind.HasField("shape") else None)


def _present(given: onnx.TypeProto, what: str) -> TensorSpec | SequenceSpec:
    if given.HasField("sequence_type"):
        element = _tensor(given.sequence_type.elem_type, f"an element of {what}")
        if element.dtype in BITS:
            raise UnsupportedError(f"{what} is a sequence of {element.dtype}")
        return SequenceSpec(element)
    return _tensor(given, what)


def spec_of(info: onnx.ValueInfoProto, what: str) -> TensorSpec:
    """Where only a tensor will do."""
    return _tensor(info.type, f"the {what} {info.name!r}")


def input_spec(info: onnx.ValueInfoProto) -> Spec:
    what = f"the input {info.name!r}"
    if info.type.HasField("optional_type"):
        return OptionalSpec(_present(info.type.optional_type.elem_type, what))
    return _present(info.type, what)


def open_axes(spec: Spec) -> dict[int, str]:
    """The axes whose extents an input leaves open, with their names if they have any."""
    shape = spec.shape if isinstance(spec, TensorSpec) else None
    return {axis: n or "" for axis, n in enumerate(shape or ()) if not isinstance(n, int)}
