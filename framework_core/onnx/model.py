"""A loaded model: what it takes, and what it gives."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

import framework_core as fc
from device_sdk.host import (
    Device,
    DType,
    DTypeError,
    InvalidArgumentError,
    get_device,
    transfer,
)
from device_sdk.host.arguments import suggestion
from device_sdk.host.dtypes import INEXACT
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.onnx import library, reader
from framework_core.onnx.context import setting
from framework_core.onnx.graph import TensorSpec, Values, collected, fits
from framework_core.onnx.kv_cache import KVCache
from framework_core.onnx.loader import Loader
from framework_core.onnx.packed import BITS, PackedTensor, byte_count, packed_bytes, wider
from framework_core.onnx.specs import OptionalSpec, SequenceSpec, Spec, input_spec, open_axes


class Model:
    """Made by `load`. Several threads may run one model at once."""

    def __init__(
        self, proto: onnx.ModelProto, source: reader.Source, device: Device, optimize: bool
    ) -> None:
        graph, opsets = proto.graph, library.opsets_of(proto)
        require(graph.output, "the model has no output: it is empty or damaged")
        require(opsets, "the model names no opset: it is damaged, or older than IR version 3")
        functions = library.Library(proto.functions)
        functions.check_supported(graph.node, opsets)
        self.device = device
        self._specs = {info.name: input_spec(info) for info in graph.input}
        self._graph = Loader(functions, device, source, optimize).model(graph, opsets)
        self._slots = dict(zip(self._specs, self._graph.inputs, strict=True))
        self._graph.names = {self._slots[k]: open_axes(spec) for k, spec in self._specs.items()}
        #: The inputs that `run` must be given. One that has an initializer may be given too.
        self.inputs = {
            name: spec
            for name, spec in self._specs.items()
            if self._slots[name] not in self._graph.constants
        }
        self.outputs = tuple(info.name for info in graph.output)
        self._cache = KVCache.of(self._graph, self._slots)

    def _tensor(self, given: Any, dtype: DType) -> Tensor:
        if isinstance(given, Tensor) and given.device is self.device:
            return given
        if type(given) is np.ndarray and given.dtype == dtype:
            return transfer.from_host(Tensor, self.device, given)
        x = fc.asarray(given, device=self.device)
        # Lists take the input's dtype, unless that would cut fractions off.
        whole = x.dtype not in INEXACT or not x.size
        if not hasattr(given, "dtype") and (whole or dtype in INEXACT):
            return fc.asarray(given, dtype=dtype, device=self.device)
        return x

    def _packed(self, given: Any, dtype: DType) -> PackedTensor:
        if isinstance(given, PackedTensor):
            data = self._tensor(given.data, fc.uint8)
            stored = TensorSpec(fc.uint8, (byte_count(given.dtype, given.shape),))
            require((data.dtype, data.shape) == stored, f"its data must be {stored}")
            return replace(given, data=data)
        if not hasattr(given, "dtype"):  # floats may be rounded, and integers must fit
            exact = fc.asarray(given, device=self.device).numpy()
            given = exact.astype(dtype)
            is_float = wider(dtype) in INEXACT
            require(is_float or (given.astype(exact.dtype) == exact).all(), "a value does not fit")
        if given.dtype != dtype:
            raise DTypeError(f"it is {given.dtype}")
        data = transfer.from_host(Tensor, self.device, packed_bytes(np.asarray(given)))
        return PackedTensor(data, dtype, given.shape)

    def _input(self, name: str, spec: Spec, given: Any) -> Any:
        if isinstance(spec, OptionalSpec):
            return None if given is None else self._input(name, spec.element, given)
        if isinstance(spec, SequenceSpec):
            if not isinstance(given, list | tuple):
                raise DTypeError(f"the input {name!r} must be {spec}, not {type(given).__name__}")
            return [self._input(f"{name}[{i}]", spec.element, x) for i, x in enumerate(given)]
        try:
            x = (self._packed if spec.dtype in BITS else self._tensor)(given, spec.dtype)
        except (InvalidArgumentError, DTypeError) as error:
            raise type(error)(f"the input {name!r} must be {spec}: {error}") from None
        if not (shape_fits := fits(spec, x.shape)) or x.dtype != spec.dtype:
            kind = DTypeError if shape_fits else InvalidArgumentError
            raise kind(f"the input {name!r} must be {spec}, not {TensorSpec(x.dtype, x.shape)}")
        return x

    def _values(self, inputs: Mapping[str, Any], checked: Container[str] = ()) -> Values:
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"the inputs must be a dict by name, not {type(inputs).__name__}")
        if inputs.keys() != self.inputs.keys():
            for name in inputs.keys() - self._specs.keys():
                hint = suggestion(str(name), self.inputs)
                raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
            inputs = {k: None for k, x in self.inputs.items() if isinstance(x, OptionalSpec)} | {
                **inputs
            }
            missing = [f"{k} ({spec})" for k, spec in self.inputs.items() if k not in inputs]
            require(not missing, f"missing inputs: {', '.join(missing)}")
        return {
            slot: inputs[k] if k in checked else self._input(k, self._specs[k], inputs[k])
            for k, slot in self._slots.items()
            if k in inputs
        }

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes arrays, lists or tensors by name. The outputs are queued on the current stream.

        Each is a tensor, or else a list for a sequence, None or a `PackedTensor`.
        """
        known = self._cache.known_pasts(inputs) if self._cache else ()
        values = self._values(inputs, known)
        grown = self._cache and self._cache.run(inputs, values, is_known=bool(known))
        taken = [x for value in values.values() for x in _tensors(value)]
        results = [self._output(value, taken) for value in grown or self._graph.run(values)]
        return dict(zip(self.outputs, results, strict=True))

    def graphs(self, inputs: Mapping[str, Any]) -> list[object]:
        """Runs the model, and returns the optimised IR of each segment that ran. Print them."""
        seen: dict[int, object] = {}
        with setting(collected, seen):
            self.run(inputs)
        return list(seen.values())

    def _output(self, value: Any, taken: list[Tensor]) -> Any:
        """With dense tensors that the caller may change without changing any other."""
        if isinstance(value, Tensor):
            if value._is_read_only:  # a part of the KV cache
                return value
            shared = value._constant or not value._layout.contiguous
            if shared or any(map(value._relation, taken)):
                return fc.asarray(value, copy=True)
            taken.append(value)
            return value
        if isinstance(value, list):
            return [self._output(x, taken) for x in value]
        if isinstance(value, PackedTensor):
            return replace(value, data=self._output(value.data, taken))
        return None if value is None else fc.asarray(value, device=self.device)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value.data if isinstance(value, PackedTensor) else value]


def to_numpy(output: Any) -> Any:
    """An output of `Model.run`, with arrays in place of its tensors."""
    if isinstance(output, list):
        return [x.numpy() for x in output]
    return None if output is None else output.numpy()


def load(
    model: reader.ModelLike, /, device: str | Device | None = None, *, optimize: bool = True
) -> Model:
    """Checks a model, and uploads its weights. All unsupported operators are named in one error.

    Without `optimize`, nodes run one by one as eager ops, and nothing is compiled or fused.
    """
    with reader.open_model(model) as (proto, source):
        return Model(proto, source, get_device(device), optimize)
