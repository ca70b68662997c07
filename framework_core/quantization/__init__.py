"""Int8 quantisation: of ONNX files after training, and of modules during or after it."""

import importlib
from typing import TYPE_CHECKING, Any

from framework_core.quantization.layers import fake_quantize
from framework_core.quantization.modules import calibrate, convert, prepare
from framework_core.quantization.report import LayerReport, Report

if TYPE_CHECKING:
    from framework_core.quantization.post_training import quantize_onnx
else:

    def __getattr__(name: str) -> Any:
        """Only `quantize_onnx` needs the onnx extra."""
        if name != "quantize_onnx":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module("framework_core.onnx")  # which names the extra if it is missing
        return importlib.import_module(f"{__name__}.post_training").quantize_onnx


__all__ = [
    "LayerReport",
    "Report",
    "calibrate",
    "convert",
    "fake_quantize",
    "prepare",
    "quantize_onnx",
]
