"""Arguments that several commands share."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from device_sdk.errors import InvalidArgumentError
from device_sdk.runtime.options import split_pair


def _pairs(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> Any:
    return dict(map(split_pair, values))


plugin_options = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs,
    help="An option of the plugin; `device-sdk list` shows them. May be repeated.",
)


def by_name(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals or name in named:
            raise InvalidArgumentError(f"{flag} {name}: write NAME=VALUE, once for each input")
        named[name] = value
    return named


def model_inputs(command: Any) -> Any:
    """Gives a command the keywords `inputs` and `shapes`: texts by the name of a model's input."""
    option = functools.partial(
        click.option, multiple=True, callback=lambda _, x, pairs: by_name(x.opts[0], pairs)
    )
    inputs = option(
        "--input", "inputs", metavar="NAME=F.npy", help="The values of a model's input."
    )
    shapes = option(
        "--shape", "shapes", metavar="NAME=1x128", help="Make up an input of this shape."
    )
    return inputs(shapes(command))


def _writable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Refuses a file that cannot be written before the work starts, not after."""
    if path is not None and not path.exists():
        if not path.parent.is_dir():
            raise click.BadParameter(f"the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK):
            raise click.BadParameter(f"the folder {path.parent} is not writable")
    return path


def output_file(flag: str, name: str, description: str) -> Callable[[Any], Any]:
    kind = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
    return click.option(flag, name, type=kind, callback=_writable, help=description)
