"""Layers and their gradients in terms of catalogue ops, one family in each module.

They are plain functions of tensors. `functional`, the gradient rules, the ONNX importer and the
bridges only adapt their own arguments to them. Images are [batch, channels, *pixels].
"""
