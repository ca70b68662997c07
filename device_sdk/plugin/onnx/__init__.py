"""A plugin around a compiler that takes ONNX. The SDK exports the graphs and binds the buffers."""

from device_sdk.plugin.onnx._binding import Run
from device_sdk.plugin.onnx._compiler import OnnxCompiler, OnnxPlugin
from device_sdk.plugin.onnx._memory import HostMemoryDevice
from device_sdk.plugin.onnx._model import Model

__all__ = ["HostMemoryDevice", "Model", "OnnxCompiler", "OnnxPlugin", "Run"]
