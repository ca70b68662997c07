"""`device-sdk quantize`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from device_sdk.host.backends import open_device
from device_sdk.host.commands import plugin_options
from framework_core.commands.inputs import device_option, model_argument

_FILE = click.Path(readable=False, path_type=Path)


@click.command()
@model_argument
@click.option(
    "--calibration",
    required=True,
    type=_FILE,
    metavar="F.npz",
    help="One array for each input, with the samples along its first axis.",
)
@click.option("--output", required=True, type=_FILE, metavar="F.onnx", help="The int8 model.")
@click.option(
    "--skip",
    multiple=True,
    metavar="NAME",
    help="A layer or tensor to keep float. May be repeated.",
)
@click.option(
    "--percentile",
    type=float,
    metavar="P",
    help="Clip values beyond this percentile, such as 99.99. Without it, ranges are min-max.",
)
@click.option(
    "--signed-weights",
    is_flag=True,
    help="Store weights as int8 around 0, not as uint8 around 128.",
)
@device_option
@plugin_options
def quantize(
    model_path: Path, target: str | None, options: Mapping[str, str], **flags: Any
) -> None:
    """Quantise an ONNX model to int8, and report each layer's error."""
    from framework_core.quantization import quantize_onnx

    report = quantize_onnx(model_path, device=open_device(target, options), **flags)
    click.echo(f"{report}\nWrote {flags['output']}.")
