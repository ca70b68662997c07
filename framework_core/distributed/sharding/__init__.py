"""Tensors that are spread over a mesh of ranks, and behave as one tensor.

A sharded tensor is a fake tensor with the layout of the whole. So views and autograd work on it
unchanged, and ops reach it behind autograd and autocast, where a program would otherwise run.
"""
