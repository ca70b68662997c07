"""Quantisation: of ONNX files after training, and of modules during or after it."""

import importlib
from typing import TYPE_CHECKING, Any

from framework_core.quantization.layers import fake_quantize
from framework_core.quantization.modules import calibrate, convert, prepare
from framework_core.quantization.report import LayerReport, Report, WeightReport

if TYPE_CHECKING:
    from framework_core.quantization.post_training import quantize_onnx
    from framework_core.quantization.weight_only import quantize_weights
else:

    def __getattr__(name: str) -> Any:
        """Only these need the onnx extra."""
        modules = {"quantize_onnx": "post_training", "quantize_weights": "weight_only"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module("framework_core.onnx")  # which names the extra if it is missing
        return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)


__all__ = [
    "LayerReport",
    "Report",
    "WeightReport",
    "calibrate",
    "convert",
    "fake_quantize",
    "prepare",
    "quantize_onnx",
    "quantize_weights",
]
