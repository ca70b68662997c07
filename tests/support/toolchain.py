"""The scaffold's simulated ONNX toolchain, with the onnx package's full check of every model."""

import runpy
from collections import Counter

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_sigmoid import sigmoid

from device_sdk.plugin import DeviceInfo, DeviceType
from device_sdk.plugin.onnx import OnnxCompiler, OnnxPlugin
from device_sdk.runtime.plugin import Plugin as HostPlugin
from support import ROOT

(_PATH,) = ROOT.glob("templates/*/parts/python_onnx/*/simulation.py")
simulation = runpy.run_path(str(_PATH))


class Checked(OnnxCompiler):
    def __init__(self, **declared):
        vars(self).update(declared)
        self.models = []

    def build(self, device, model):
        onnx.checker.check_model(model.proto, full_check=True)
        self.models = [*self.models[-99:], model]
        return self.run_by(model)

    def operators_of(self, position=-1):
        return Counter(node.op_type for node in self.models[position].proto.graph.node)


class OnOnnxRuntime(Checked):
    check = staticmethod(simulation["check"])
    rules = simulation["RULES"]
    run_by = staticmethod(simulation["build"])


class Sigmoid(OpRun):
    """The evaluator's own rounds to float16 after each of its three steps."""

    def _run(self, x):
        return (sigmoid(x.astype("float64")).astype(x.dtype),)


class OnReference(Checked):
    """The SDK's own spellings, where ONNX Runtime needs others."""

    def run_by(self, model):
        evaluator = ReferenceEvaluator(model.serialize(), new_ops=[Sigmoid])
        return lambda inputs, outputs: evaluator.run(None, inputs)


def plugin_of(compiler):
    fields = {
        "name": "toolchain",
        "version": "1",
        "compiler": compiler,
        "discover": lambda self, config: [DeviceInfo("ONNX", type=DeviceType.SIMULATED)],
    }
    return type("ToolchainPlugin", (OnnxPlugin,), fields)


def create(compiler):
    return HostPlugin(plugin_of(compiler)().__dsdk_table__()).create({}).device()
