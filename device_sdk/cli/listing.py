"""`device-sdk list`."""

import dataclasses
import json
import textwrap

import click

from device_sdk.runtime.device import deviations_text
from device_sdk.runtime.probe import TIMEOUT, probe_plugins


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--timeout",
    type=float,
    default=TIMEOUT,
    show_default=True,
    help="Seconds for a plugin to load.",
)
def list_plugins(as_json: bool, timeout: float) -> None:
    """Show the plugins and their devices, or why one has none."""
    if not timeout > 0:
        raise click.BadParameter("it must be more than 0 seconds", param_hint="--timeout")
    plugins = probe_plugins(timeout)
    if as_json:
        document = {"schema": 1, "plugins": [dataclasses.asdict(plugin) for plugin in plugins]}
        click.echo(json.dumps(document, indent=2))
        return
    for plugin in plugins:
        title = " ".join(filter(None, (plugin.name or "(unnamed)", plugin.version)))
        click.echo(f"{click.style(title, bold=True)}  from {plugin.origin}")
        if plugin.error:
            click.secho(textwrap.indent(f"unavailable: {plugin.error}", "  "), fg="red")
        for name, info in plugin.devices.items():
            click.echo(f"  {name}  {info.name} ({info.type}), driver {info.driver_version}")
            if declared := deviations_text(dataclasses.asdict(info)):
                click.echo(f"    declares: {declared}")
        for name, error in plugin.device_errors.items() if plugin.devices else ():
            click.secho(textwrap.indent(f"{name}  unavailable: {error}", "  "), fg="red")
        if plugin.extensions:
            click.echo(f"  extensions: {', '.join(plugin.extensions)}")
        for key, description in plugin.options.items():
            click.secho(f"  option {key}: {description}", dim=True)
