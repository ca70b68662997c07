"""`device-sdk coverage`."""

import json
from pathlib import Path
from typing import Any

import click

import framework_core as fc
from device_sdk.host import files
from device_sdk.host.commands import output_file
from framework_core.commands.inputs import ModelArguments, model_options


@click.command()
@model_options
@output_file("--json", "json_path", "Write the report as JSON too.")
def coverage(json_path: Path | None, **arguments: Any) -> None:
    """Show how a device runs each op of a model, and which kernels to write next."""
    from device_sdk.host import tools

    model, inputs = ModelArguments(**arguments).load({"--json": json_path})
    with fc.fallback("allow"), tools.coverage(model.device) as report:
        model.run(inputs)  # in which kernels are compiled, and weights packed
        report.reset()
        model.run(inputs)
    click.echo(report)
    if json_path:
        files.write_text(json_path, json.dumps(report.to_json(), indent=2) + "\n")
