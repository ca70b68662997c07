"""Runs a model for `device-sdk check --model`, which finds this through an entry point."""

from collections.abc import Mapping
from pathlib import Path

from device_sdk.host import Device
from framework_core.commands.inputs import ModelArguments
from framework_core.onnx.reader import files_of as files_of


def run(path: str, device: Device, shapes: Mapping[str, str], inputs: Mapping[str, str]) -> None:
    """Once, with the inputs that `device-sdk run` would give it."""
    model, arrays = ModelArguments(Path(path), str(device), inputs, shapes, {}).load({})
    for tensor in model.run(arrays).values():
        tensor.numpy()
