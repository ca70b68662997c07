"""OpenVINO as the compiler."""

import sys

from device_sdk import UnsupportedError
from device_sdk.plugin.onnx import OnnxCompiler

sys.modules.setdefault("openvino_telemetry", None)  # or the next line reports to Intel
import openvino as ov

INEXACT = {"erf", "remainder", "floor_divide", "atan2", "sort", "argsort"}
THROUGH_FLOATS = {"sum", "prod", "max", "min", "pow", "matmul", "integer_matmul", "integer_conv2d"}


def divide(o, a, b):
    """OpenVINO multiplies by the reciprocal, so a tiny or huge divisor is scaled first."""
    scale = o.Where(o.Less(o.Abs(b), 1e-30), o.constant(2.0**40, b.dtype), 1)
    scale = o.Where(o.Less(1e30, o.Abs(b)), 2.0**-40, scale)
    return o.Div(o.Mul(a, scale), o.Where(o.Less(a, a), a, o.Mul(b, scale)))


class OpenVINOCompiler(OnnxCompiler):
    dtypes = ("bool", "int8", "uint8", "int32", "int64", "float16", "float32")
    max_rank = 8
    widens_float16 = True  # or it folds constants in float16
    keeps_nan = False  # the profile says so, and the host sees to it
    rules = {  # noqa: RUF012 - the README explains these
        "dsdk.divide": divide,
        "dsdk.exp": lambda o, x: o.Mul(o.Pow(2.7182817, x), o.Exp(o.Mul(x, 3.0367853e-8))),
        "dsdk.pow": lambda o, a, b: o.Pow(a, o.Where(o.Less(a, a), a, b)),
    }

    def __init__(self, core, target):
        self.core, self.target, self.symbolic = core, target, not target.startswith("NPU")

    def check(self, device, call):
        op, result = call.op.removeprefix("dsdk."), call.outputs[0].dtype
        if op in INEXACT or "quantize" in op or (op == "cast" and result == "float16"):
            raise UnsupportedError("OpenVINO's result is outside the op's bound")
        if op in THROUGH_FLOATS and result.kind in "iu":
            raise UnsupportedError("OpenVINO computes its integers in float32")

    def build(self, device, model):
        self.core.set_property("CPU", {"SNIPPETS_MODE": "DISABLE"})  # the README says why
        graph, hints = self.core.read_model(model.by_address()), {"INFERENCE_PRECISION_HINT": "f32"}
        request = self.core.compile_model(graph, self.target, hints).create_infer_request()

        def run(inputs, outputs):
            for name, array in (inputs | outputs).items():
                request.set_tensor(name, ov.Tensor(array, shared_memory=True))
            request.infer(share_outputs=True)

        return run
