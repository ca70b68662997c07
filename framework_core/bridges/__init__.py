"""Stock PaddlePaddle, PyTorch and ONNX Runtime on any plugin. Each package has a `register`."""
