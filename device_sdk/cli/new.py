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
_MAX_TEXT = 200


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        tidy = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        hint = f" Try {tidy}." if _NAME.fullmatch(tidy) else ""
        raise InvalidArgumentError(
            f"{name!r} cannot name a plugin. Use at most 63 lower-case letters, digits and "
            f"underscores; start with a letter, and end with a letter or a digit.{hint}"
        )
    if distribution("device-sdk").entry_points.select(group=ENTRY_POINT_GROUP, name=name):
        raise InvalidArgumentError(f"{name} is the name of a plugin that comes with the SDK")
    if name in ("paddle", "torch"):
        raise InvalidArgumentError(f"device_sdk_{name} is a package that comes with the SDK")


def _literal(what: str, text: str) -> str:
    """A user's text in a form that survives cookiecutter, which renders each answer."""
    if not (text.strip() and text.isprintable() and len(text) <= _MAX_TEXT):
        raise InvalidArgumentError(
            f"--{what} must be one line of 1 to {_MAX_TEXT} printable characters, not {text!r:.80}"
        )
    return text.strip().replace("{", "{{ '{' }}")


@click.command()
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(["npu", "mlu", "ipu"], case_sensitive=False),
    default="npu",
    show_default=True,
    help="npu: one queue and an op library. mlu: several cards and queues, and a tracing unit. "
    "ipu: a graph compiler and no kernels.",
)
@click.option(
    "--language",
    type=click.Choice(["c", "python"], case_sensitive=False),
    default="c",
    show_default=True,
    help="python: a synchronous prototype of that kind, with no build step.",
)
@click.option(
    "--compiler",
    type=click.Choice(["own", "onnx"], case_sensitive=False),
    default="own",
    show_default=True,
    help="onnx: for a toolchain that takes ONNX models. It needs --kind ipu --language python.",
)
@click.option("--vendor", help="Who holds the copyright.  [default: The NAME authors]")
@click.option("--license", help="The licence's name.  [default: Proprietary]")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where the folder NAME is made.",
)
def new(
    name: str, kind: str, language: str, compiler: str, output_dir: Path, **texts: str | None
) -> None:
    """Write the project of a new plugin, ready to install."""
    from cookiecutter.main import cookiecutter

    _check_name(name)
    if compiler == "onnx" and (kind, language) != ("ipu", "python"):
        raise InvalidArgumentError("--compiler onnx needs --kind ipu --language python")
    answers = {"name": name, "kind": kind, "language": language, "compiler": compiler}
    answers |= {what: _literal(what, text) for what, text in texts.items() if text is not None}
    project = output_dir / name
    if project.exists() or project.is_symlink():
        raise InvalidArgumentError(f"{project} already exists; nothing was written")
    output_dir.mkdir(parents=True, exist_ok=True)
    # Made beside its place and then moved, so that a failure leaves no half project.
    with tempfile.TemporaryDirectory(dir=output_dir, prefix=".device-sdk-") as scratch:
        made = cookiecutter(
            str(files("device_sdk") / "templates"),
            no_input=True,
            extra_context=answers,
            output_dir=scratch,
            default_config={"replay_dir": f"{scratch}/.replay", "cookiecutters_dir": scratch},
        )
        Path(made).rename(project)
    path = shlex.quote(str(project) if project.is_absolute() else f"./{project}")
    click.echo(f"Wrote {project}. Next:\n  pip install {path}\n  device-sdk check {name}")
