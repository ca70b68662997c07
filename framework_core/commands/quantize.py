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
    type=_FILE,
    metavar="F.npz",
    help="One array for each input, with the samples along its first axis.",
)
@click.option("--output", required=True, type=_FILE, metavar="F.onnx", help="The new model.")
@click.option(
    "--bits",
    type=int,
    metavar="4|8",
    help="Quantise only the weights, in groups. This needs no calibration.",
)
@click.option(
    "--group-size", type=int, metavar="N", help="With --bits: the weights that share a scale (32)."
)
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
    """Quantise an ONNX model to int8, or only its weights, and report each layer's error."""
    from framework_core import quantization

    by_weights = flags["bits"] is not None
    others = (
        ("calibration", "percentile", "signed_weights") if by_weights else ("bits", "group_size")
    )
    for name in others:
        if (value := flags.pop(name)) is not None and value is not False:
            relation = "does not go with" if by_weights else "needs"
            raise click.UsageError(f"--{name.replace('_', '-')} {relation} --bits.")
    report: object
    if by_weights:
        given = {name: value for name, value in flags.items() if value is not None}
        report = quantization.quantize_weights(model_path, **given)
    elif flags["calibration"] is None:
        raise click.UsageError("Give --calibration for int8, or --bits for the weights alone.")
    else:
        device = open_device(target, options)
        report = quantization.quantize_onnx(model_path, device=device, **flags)
    click.echo(f"{report}\nWrote {flags['output']}.")
