"""`device-sdk new`."""

import re
import shlex
import tempfile
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

import click

from device_sdk.errors import InvalidArgumentError
from device_sdk.runtime.discovery import ENTRY_POINT_GROUP

_NAME = re.compile(r"[a-z]([a-z0-9_]{0,61}[a-z0-9])?")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        tidy = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        raise InvalidArgumentError(
            f"{name!r} cannot name a plugin. Use at most 63 lower-case letters, digits and "
            "underscores; start with a letter, and end with a letter or a digit."
            + f" Try {tidy}."
            * bool(_NAME.fullmatch(tidy))
        )
    if distribution("device-sdk").entry_points.select(group=ENTRY_POINT_GROUP, name=name):
        raise InvalidArgumentError(f"{name} is the name of a plugin that comes with the SDK")


@click.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(["npu"], case_sensitive=False), default="npu")
@click.option("--language", type=click.Choice(["c"], case_sensitive=False), default="c")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where the folder NAME is made.",
)
def new(name: str, kind: str, language: str, output_dir: Path) -> None:
    """Write the project of a new plugin, ready to install."""
    from cookiecutter.main import cookiecutter

    _check_name(name)
    project = output_dir / name
    if project.exists() or project.is_symlink():
        raise InvalidArgumentError(f"{project} already exists; nothing was written")
    output_dir.mkdir(parents=True, exist_ok=True)
    # Made beside its place and then moved, so that a failure leaves no half project.
    with tempfile.TemporaryDirectory(dir=output_dir, prefix=".device-sdk-") as scratch:
        made = cookiecutter(
            str(files("device_sdk") / "templates"),
            no_input=True,
            extra_context={"name": name, "kind": kind},
            output_dir=scratch,
            default_config={"replay_dir": f"{scratch}/.replay", "cookiecutters_dir": scratch},
        )
        Path(made).rename(project)
    path = shlex.quote(str(project) if project.is_absolute() else f"./{project}")
    click.echo(f"Wrote {project}. Next:\n  pip install {path}\n  device-sdk check {name}")
