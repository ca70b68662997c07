"""`device-sdk quantize`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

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
    model_path: Path, calibration: Path, output: Path, skip: Sequence[str],
    percentile: float | None, signed_weights: bool, target: str | None, options: Mapping[str, str],
) -> None:  # fmt: skip
    """Quantise an ONNX model to int8, and report each layer's error."""
    from framework_core.quantization import quantize_onnx

    device = open_device(target, options)
    report = quantize_onnx(
        model_path, calibration, output,
        percentile=percentile, skip=skip, signed_weights=signed_weights, device=device,
    )  # fmt: skip
    click.echo(f"{report}\nWrote {output}.")
