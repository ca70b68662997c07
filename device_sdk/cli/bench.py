"""`device-sdk bench`."""

import dataclasses
import json
from pathlib import Path

import click

from device_sdk import dtypes, files, measurements
from device_sdk.cli.common import output_file, plugin_options
from device_sdk.runtime import loaded_files
from device_sdk.runtime.discovery import default_device, open_target


@click.command()
@click.argument("target", required=False)
@click.option(
    "--dtype",
    type=click.Choice([dtype.name for dtype in dtypes.FLOATS]),
    default="float32",
    show_default=True,
    help="Of the kernels' operands.",
)
@plugin_options
@output_file("--json", "json_file", "Write the results as JSON.")
def bench(target: str | None, dtype: str, options: dict[str, str], json_file: Path | None) -> None:
    """Measure launch latency, copy bandwidth and the main kernels' rates.

    TARGET is a plugin's name, a device, or the path of a library or a .py file. Without it, the
    default device is measured.
    """
    device = open_target(target or default_device(), options)
    files.check_outputs({"--json": json_file}, loaded_files.files_of(device))
    info = device.info
    click.secho(f"{device}: {info.name} ({info.type}), driver {info.driver_version}", bold=True)
    results = []
    for result in measurements.measure(device, dtypes.as_dtype(dtype)):
        results.append(dataclasses.asdict(result))
        figure = "-" if result.value is None else f"{result.value:,.2f}"
        line = f"  {result.name:20}{figure:>10} {result.unit:9}{result.operands:22}{result.note}"
        click.echo(line.rstrip())
    if json_file:
        document = {
            "schema": 1,
            "device": str(device),
            "info": dataclasses.asdict(info),
            "options": device.options,
            "dtype": dtype,
            "results": results,
        }
        files.write_text(json_file, json.dumps(document, indent=1) + "\n")
