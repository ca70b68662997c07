"""The `device-sdk` command. Each subcommand is imported only when it is needed."""

import importlib
import sys
from importlib.metadata import entry_points
from typing import Any

import click

import device_sdk

_OWN = {
    "bench": "device_sdk.cli.bench:bench",
    "check": "device_sdk.cli.check:check",
    "list": "device_sdk.cli.listing:list_plugins",
    "new": "device_sdk.cli.new:new",
    "ops": "device_sdk.cli.ops:ops",
    "tune": "device_sdk.cli.tune:tune",
}


def _commands() -> dict[str, str]:
    """Ours, and those that other packages add through the entry-point group."""
    return {point.name: point.value for point in entry_points(group="device_sdk.commands")} | _OWN


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module, _, name = (_OWN.get(cmd_name) or _commands().get(cmd_name, "")).partition(":")
        return getattr(importlib.import_module(module), name) if module else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(130)
        except BrokenPipeError:
            raise  # click ends quietly
        except (device_sdk.Error, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(device_sdk.__version__, prog_name="device-sdk")
def main() -> None:
    """Scaffold, list, certify and use device plugins.

    Exit status: 0 success; 1 a check or comparison failed; 2 wrong usage, or something could not
    be loaded or run.
    """
