"""ONNX's standard backend interface. The module itself serves as the backend.

A device is one of this SDK's, or "CPU", which in ONNX's tools stands for the default one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from device_sdk.host import Error, UnsupportedError, get_device
from framework_core.lowering.checks import require
from framework_core.onnx import library
from framework_core.onnx.model import Model, load, to_numpy

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    require(len(listed) == len(names), f"{len(listed)} inputs were given for {', '.join(names)}")
    return dict(zip(names, listed, strict=True))


def _array(x: Any) -> Any:
    """A list of arrays is a sequence, and any other list is a tensor."""
    return x if isinstance(x, list) and x and isinstance(x[0], np.ndarray) else np.asarray(x)


def _type_of(x: Any) -> onnx.TypeProto:
    helper, is_sequence = onnx.helper, isinstance(x, list)
    dtype = helper.np_dtype_to_tensor_dtype((x[0] if is_sequence else x).dtype)
    tensor = helper.make_tensor_type_proto(dtype, None if is_sequence else x.shape)
    return helper.make_sequence_type_proto(tensor) if is_sequence else tensor


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name. The NumPy results can be indexed both ways."""
        results = self._model.run(_by_name(list(self._model.inputs), inputs))
        return self._outputs(*(to_numpy(results[name]) for name in self._model.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(None if device == "CPU" else device)
        except Error:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """Of other keywords, only `optimize` counts: ONNX's test runner passes its own too."""
        optimize = kwargs.get("optimize", True)
        return BackendRep(load(model, None if device == "CPU" else device, optimize=optimize))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """In the newest opset, or in `opset_version`."""
        helper = onnx.helper
        given = _by_name([name for name in node.input if name], inputs)
        arrays = {name: _array(x) for name, x in given.items()}
        infos = [helper.make_value_info(name, _type_of(x)) for name, x in arrays.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", library.NEWEST_OPSET))
        model = helper.make_model(
            helper.make_graph([node], "node", infos, outputs), opset_imports=[opset]
        )
        results: tuple[Any, ...] = cls.prepare(model, device, **kwargs).run(arrays)
        return results


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
