"""A plugin around OpenVINO. It is tested on OpenVINO's CPU device, and has met no NPU."""

import os
import sys

from device_sdk import PluginLoadError, UnsupportedError
from device_sdk.plugin import DeviceInfo, DeviceType, Option
from device_sdk.plugin.onnx import OnnxCompiler, OnnxPlugin

os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")  # it keeps code for each shape
sys.modules.setdefault("openvino_telemetry", None)  # or the next line reports to Intel
import openvino as ov

PROFILE = {"has_float64": False, "narrows_int64": True, "flushes_subnormals": True}
BOTH = ("max", "min", "max_pool2d", "conv2d", "fused_conv2d")
NAN = ("argmax", "argmin", "maximum", "minimum", "clip", "relu", "softmax", "log_softmax")
DROPS = {"drops_nan": (*BOTH, *NAN), "drops_infinity": (*BOTH, "gelu")}
INEXACT = {"erf", "remainder", "floor_divide", "atan2", "sort", "argsort"}
THROUGH_FLOATS = {"sum", "prod", "max", "min", "pow", "matmul", "integer_matmul", "integer_conv2d"}


def divide(o, a, b):
    """OpenVINO multiplies by the reciprocal, so a tiny or huge divisor is scaled first."""
    scale = o.Where(o.Less(o.Abs(b), 1e-30), o.constant(2.0**40, b.dtype), 1)
    scale = o.Where(o.Less(1e30, o.Abs(b)), 2.0**-40, scale)
    return o.Div(o.Mul(a, scale), o.opaque(o.Mul(b, scale), a))


class OpenVINOCompiler(OnnxCompiler):
    dtypes = ("bool", "int8", "uint8", "int32", "int64", "float16", "float32")
    max_rank = 8
    widens_float16 = True  # or it folds constants in float16
    keeps_nan = False  # the profile says so, and the host sees to it
    rules = {  # noqa: RUF012 - the README explains these
        "dsdk.divide": divide,
        "dsdk.exp": lambda o, x: o.Mul(o.Pow(2.7182817, x), o.Exp(o.Mul(x, 3.0367853e-8))),
        "dsdk.pow": lambda o, a, b: o.Pow(a, o.opaque(b, a)),
        "dsdk.negative": lambda o, x: o.Mul(x, o.opaque(-1, x)),
        "dsdk.subtract": lambda o, a, b: o.Add(a, o.Mul(b, o.opaque(-1, b))),
        "dsdk.gelu": lambda o, x: o.Where(o.Less(1e4, x), x, o.Gelu(x)),
        "dsdk.where": lambda o, c, a, b: o.Where(o.Equal(o.cast(c, "int32"), 1), a, b),
    }

    def __init__(self, core, target):  # the README explains the properties
        core.set_property("CPU", {"SNIPPETS_MODE": "DISABLE", "CPU_RUNTIME_CACHE_CAPACITY": "16"})
        self.core, self.target, self.symbolic = core, target, not target.startswith("NPU")

    def check(self, device, call):
        op, result = call.op.removeprefix("dsdk."), call.outputs[0].dtype
        if op in INEXACT or "quantize" in op or (op == "cast" and result == "float16"):
            raise UnsupportedError("OpenVINO's result is outside the op's bound")
        if op in THROUGH_FLOATS and result.kind in "iu":
            raise UnsupportedError("OpenVINO computes its integers in float32")

    def build(self, device, model):
        graph, hints = self.core.read_model(model.by_address()), {"INFERENCE_PRECISION_HINT": "f32"}
        request = self.core.compile_model(graph, self.target, hints).create_infer_request()

        def run(inputs, outputs):
            for name, array in (inputs | outputs).items():
                request.set_tensor(name, ov.Tensor(array, shared_memory=True))
            request.infer(share_outputs=True)

        return run


class OpenVINOPlugin(OnnxPlugin):
    name = "openvino"
    version = "0.1.0"
    options = (Option("device", "OpenVINO's device, such as GPU or NPU; CPU by default"),)

    def discover(self, config):
        core, target = ov.Core(), config.options.get("device", "CPU")
        try:
            name = core.get_property(target, "FULL_DEVICE_NAME")
        except RuntimeError as error:
            raise PluginLoadError(f"OpenVINO has {core.available_devices}, no {target}") from error
        self.compiler = OpenVINOCompiler(core, target)
        kind = DeviceType.__members__.get(target.partition(".")[0], DeviceType.ACCELERATOR)
        return [DeviceInfo(name, type=kind, driver_version=ov.get_version(), **PROFILE, **DROPS)]
