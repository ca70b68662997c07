"""Checkpoints, as safetensors files."""

from framework_core.io.checkpoint import load, save
from framework_core.io.safetensors import read, write
from framework_core.io.state import CheckpointError

__all__ = ["CheckpointError", "load", "read", "save", "write"]
