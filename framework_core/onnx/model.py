"""A loaded model: what it takes, and what it gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

import framework_core as fc
from device_sdk.host import Device, DType, DTypeError, InvalidArgumentError, get_device, transfer
from device_sdk.host.arguments import suggestion
from device_sdk.host.dtypes import INEXACT
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.onnx import library, reader
from framework_core.onnx.context import Value, setting
from framework_core.onnx.graph import TensorSpec, Values, collected, fits
from framework_core.onnx.loader import Loader, spec_of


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
        self._specs = {info.name: spec_of(info, "input") for info in graph.input}
        self._graph = Loader(functions, device, source, optimize).model(graph, opsets)
        self._slots = dict(zip(self._specs, self._graph.inputs, strict=True))
        self._graph.names = {
            self._slots[name]: {
                a: n or "" for a, n in enumerate(spec.shape) if not isinstance(n, int)
            }
            for name, spec in self._specs.items()
            if spec.shape
        }
        #: The inputs that `run` must be given. One that has an initializer may be given too.
        self.inputs = {
            name: spec
            for name, spec in self._specs.items()
            if self._slots[name] not in self._graph.constants
        }
        self.outputs = tuple(info.name for info in graph.output)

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

    def _input(self, name: str, given: Any) -> Tensor:
        spec = self._specs[name]
        try:
            x = self._tensor(given, spec.dtype)
        except (InvalidArgumentError, DTypeError) as error:
            raise type(error)(f"the input {name!r} must be {spec}: {error}") from None
        if not (shape_fits := fits(spec, x.shape)) or x.dtype != spec.dtype:
            kind = DTypeError if shape_fits else InvalidArgumentError
            raise kind(f"the input {name!r} must be {spec}, not {TensorSpec(x.dtype, x.shape)}")
        return x

    def _values(self, inputs: Mapping[str, Any]) -> Values:
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"the inputs must be a dict by name, not {type(inputs).__name__}")
        if inputs.keys() != self.inputs.keys():
            for name in inputs.keys() - self._specs.keys():
                hint = suggestion(str(name), self.inputs)
                raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
            missing = [f"{k} ({spec})" for k, spec in self.inputs.items() if k not in inputs]
            require(not missing, f"missing inputs: {', '.join(missing)}")
        return {slot: self._input(k, inputs[k]) for k, slot in self._slots.items() if k in inputs}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Takes arrays, lists or tensors by name. The outputs are queued on the current stream."""
        values = self._values(inputs)
        taken: list[Any] = list(values.values())
        for value in self._graph.run(values):
            taken.append(self._output(value, taken))
        return dict(zip(self.outputs, taken[-len(self.outputs) :], strict=True))

    def graphs(self, inputs: Mapping[str, Any]) -> list[object]:
        """Runs the model, and returns the optimised IR of each segment that ran. Print them."""
        seen: dict[int, object] = {}
        with setting(collected, seen):
            self.run(inputs)
        return list(seen.values())

    def _output(self, value: Value, taken: list[Tensor]) -> Tensor:
        """A dense tensor that the caller may change without changing any other."""
        if not isinstance(value, Tensor):
            return fc.asarray(value, device=self.device)
        shared = value._constant or not value._layout.contiguous or any(map(value._relation, taken))
        return fc.asarray(value, copy=True) if shared else value


def load(
    model: reader.ModelLike, /, device: str | Device | None = None, *, optimize: bool = True
) -> Model:
    """Checks a model, and uploads its weights. All unsupported operators are named in one error.

    Without `optimize`, nodes run one by one as eager ops, and nothing is compiled or fused.
    """
    with reader.open_model(model) as (proto, source):
        return Model(proto, source, get_device(device), optimize)
