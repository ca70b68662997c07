"""The compiler. The SDK turns each graph into an ONNX model, and binds the buffers."""

from device_sdk.plugin.onnx import HostMemoryDevice, Model, OnnxCompiler, Run

from . import simulation

VERSION = simulation.VERSION


class ToolchainCompiler(OnnxCompiler):
    # What your toolchain takes. The host decomposes the rest, or computes it on the CPU.
    # dtypes = ("bool", "int32", "int64", "float16", "float32")
    # operators = {"Conv", "MatMul", "Relu", "Softmax"}

    # What the simulation gets wrong. Delete these two lines with it.
    check = staticmethod(simulation.check)
    rules = simulation.RULES

    def build(self, device: HostMemoryDevice, model: Model) -> Run:
        """Replace this. `model.proto` is the ONNX model, and `model.weights` has its weights.

        `model.serialize()` and `model.save(path)` put the two together. Return a function
        `run(inputs, outputs)` of two dicts of arrays, which fills the outputs or returns new ones.
        """
        return simulation.build(model)
