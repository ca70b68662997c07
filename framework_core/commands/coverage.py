"""`device-sdk coverage`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

import framework_core as fc
from device_sdk.host import files
from device_sdk.host.commands import output_file
from framework_core.commands.inputs import model_options, open_model


@click.command()
@model_options
@output_file("--json", "json_path", "Write the report as JSON too.")
def coverage(
    model_path: Path, target: str | None, paths: Sequence[str], shapes: Sequence[str],
    options: Mapping[str, str], json_path: Path | None,
) -> None:  # fmt: skip
    """Show how a device runs each op of a model, and which kernels to write next."""
    from device_sdk.host import tools

    model, inputs = open_model(model_path, target, paths, shapes, options, {"--json": json_path})
    with fc.fallback("allow"), tools.coverage(model.device) as report:
        model.run(inputs)  # in which kernels are compiled, and weights packed
        report.reset()
        model.run(inputs)
    click.echo(report)
    if json_path:
        files.write_text(json_path, json.dumps(report.to_json(), indent=2) + "\n")
