"""A loaded model. Its nodes run one by one, so shapes may change from call to call."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

import framework_core as fc
from device_sdk import Device, DTypeError, Error, InvalidArgumentError, UnsupportedError, get_device
from device_sdk.dtypes import INEXACT, DType, HostArray
from device_sdk.errors import suggestion
from framework_core.onnx import arithmetic, reader, shaping
from framework_core.onnx.call import HOST_LIMIT, Call, Value
from framework_core.tensor import Tensor

OPERATORS = arithmetic.OPERATORS | shaping.OPERATORS
_OLDEST_OPSET = 9
_DEFAULT_DOMAIN = ("", "ai.onnx")


class TensorSpec(NamedTuple):
    """A model's input. An extent is a number, the name of a dynamic one, or None if unknown."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        extents = ("?" if n is None else str(n) for n in self.shape or ())
        return f"{self.dtype}[{'...' if self.shape is None else ','.join(extents)}]"


class _Node(NamedTuple):
    label: str
    run: Callable[..., Any]
    call: Call
    inputs: list[str]
    outputs: list[str]
    last_uses: list[str]


def _spec(info: onnx.ValueInfoProto) -> TensorSpec:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {info.name!r} is not a tensor")
    kind = info.type.tensor_type
    known = (d.HasField("dim_value") and d.dim_value >= 0 for d in kind.shape.dim)
    extents = tuple(
        d.dim_value if fixed else d.dim_param or None
        for d, fixed in zip(kind.shape.dim, known, strict=True)
    )
    dtype = reader.dtype_of(kind.elem_type, f"the input {info.name!r}")
    return TensorSpec(dtype, extents if kind.HasField("shape") else None)


def _opset(model: onnx.ModelProto) -> int:
    """The model's opset, once everything in it is known to be supported."""
    if not model.graph.output:
        raise InvalidArgumentError("the model has no output: it is empty or damaged")
    missing = set()
    for node in model.graph.node:
        if node.domain not in _DEFAULT_DOMAIN:
            missing.add(f"{node.domain}.{node.op_type}")
        elif node.op_type not in OPERATORS and node.op_type != "Constant":
            missing.add(node.op_type)
    if missing:
        raise UnsupportedError(f"unsupported ONNX operators: {', '.join(sorted(missing))}")
    version: int = max(
        (o.version for o in model.opset_import if o.domain in _DEFAULT_DOMAIN), default=0
    )
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= version <= newest:
        raise UnsupportedError(f"opset {version} is not within {_OLDEST_OPSET} to {newest}")
    return version


class Model:
    """Made by `load`. Several threads may run one model at once."""

    def __init__(self, proto: onnx.ModelProto, device: Device) -> None:
        opset, graph = _opset(proto), proto.graph
        self.device = device
        self._specs = {info.name: _spec(info) for info in graph.input}
        self._constants = {t.name: self._constant(reader.array_of(t)) for t in graph.initializer}
        #: The inputs that `run` must be given.
        self.inputs = {k: spec for k, spec in self._specs.items() if k not in self._constants}
        self.outputs = tuple(info.name for info in graph.output)

        self._nodes: list[_Node] = []
        defined = {"", *self._specs, *self._constants}
        for number, node in enumerate(graph.node):
            label = f"node {node.name or number} ({node.op_type})"
            attributes = {a.name: reader.attribute_of(a) for a in node.attribute}
            for name in set(node.input) - defined:
                raise InvalidArgumentError(f"{label} reads {name!r}, which nothing before it makes")
            defined.update(node.output)
            if node.op_type == "Constant":
                value = self._constant(shaping.constant(attributes))
                self._constants.update(dict.fromkeys(node.output, value))
            else:
                call = Call(device, opset, attributes, len(node.output))
                run = OPERATORS[node.op_type]
                self._nodes.append(_Node(label, run, call, [*node.input], [*node.output], []))
        for name in set(self.outputs) - (defined - {""}):
            raise InvalidArgumentError(f"nothing in the model makes its output {name!r}")
        last = {name: node for node in self._nodes for name in (*node.inputs, *node.outputs)}
        for name in last.keys() - {"", *self.outputs}:
            last[name].last_uses.append(name)

    def _constant(self, values: HostArray) -> Value:
        if values.ndim == 0 or (values.dtype.kind in "iub" and values.size <= HOST_LIMIT):
            return values
        tensor = fc.asarray(values, device=self.device)
        tensor._freeze()
        return tensor

    def _input(self, name: str, given: Any) -> Tensor:
        if name not in self._specs:
            hint = suggestion(str(name), self.inputs)
            raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
        spec = self._specs[name]
        x = fc.asarray(given, device=self.device)
        # Lists take the input's dtype, unless that would cut fractions off.
        if not hasattr(given, "dtype") and (spec.dtype in INEXACT or x.dtype not in INEXACT):
            x = fc.asarray(given, dtype=spec.dtype, device=self.device)
        fits = spec.shape is None or (
            len(spec.shape) == x.ndim
            and all(n == m for n, m in zip(spec.shape, x.shape, strict=True) if isinstance(n, int))
        )
        if x.dtype != spec.dtype or not fits:
            kind = DTypeError if fits else InvalidArgumentError
            raise kind(f"the input {name!r} must be {spec}, not {TensorSpec(x.dtype, x.shape)}")
        return x

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Takes arrays, lists or tensors by name. The outputs are queued on the current stream."""
        given = {name: self._input(name, value) for name, value in inputs.items()}
        if missing := [f"{k} ({spec})" for k, spec in self.inputs.items() if k not in given]:
            raise InvalidArgumentError(f"missing inputs: {', '.join(missing)}")
        values: dict[str, Any] = {**self._constants, **given}
        for node in self._nodes:
            try:
                results = node.run(node.call, *[values[n] if n else None for n in node.inputs])
                several = results if isinstance(results, tuple) else (results,)
                for name, result in zip(node.outputs, several, strict=False):
                    on_host = isinstance(result, np.ndarray) and result.size > HOST_LIMIT
                    values[name] = node.call.tensor(result) if on_host else result
            except Error as error:
                raise type(error)(f"{node.label}: {error}") from None
            except (ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
                raise InvalidArgumentError(f"{node.label} is not valid: {error}") from error
            for name in node.last_uses:
                values.pop(name, None)
        return {name: self._output(values[name], given) for name in self.outputs}

    def _output(self, value: Value, given: Mapping[str, Tensor]) -> Tensor:
        """A dense tensor that the caller may change without changing a weight or an input."""
        shared = isinstance(value, Tensor) and (
            value._constant
            or not value._layout.contiguous
            or any(map(value._relation, given.values()))
        )
        return fc.asarray(value, device=self.device, copy=True if shared else None)


def load(
    model: str | os.PathLike[str] | onnx.ModelProto, /, device: str | Device | None = None
) -> Model:
    """Checks a model, and uploads its weights. All unsupported operators are named in one error."""
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise DTypeError(f"a model is a path or a ModelProto, not {type(model).__name__}")
    proto = model if isinstance(model, onnx.ModelProto) else reader.read_model(model)
    return Model(proto, get_device(device))
