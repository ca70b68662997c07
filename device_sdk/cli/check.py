"""`device-sdk check`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from device_sdk import conformance, files
from device_sdk.cli.common import model_inputs, output_file, plugin_options
from device_sdk.conformance import models, runner
from device_sdk.conformance.harness.waivers import LEVELS
from device_sdk.conformance.report import render

_FORMATS: dict[str, Callable[[conformance.Report], str]] = {
    "json": lambda report: json.dumps(report.to_json(), indent=1) + "\n",
    "junit": render.as_junit,
    "html": lambda report: render.as_html(report.to_json()),
}


@contextmanager
def _progress() -> Iterator[Callable[[int, int, int], None]]:
    """A bar on a terminal; elsewhere a line for each quarter of a long run."""
    if not sys.stderr.isatty():

        def line(done: int, failed: int, total: int) -> None:
            if total > 1000 and done % (total // 4 + 1) == 0:
                click.echo(f"{done} of {total} cases, {failed} failed", err=True)

        yield line
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda done, failed, total: bar.update(
            task, completed=done, total=total, description=f"{failed} failed"
        )


@click.command()
@click.argument("target")
@click.option("--quick", is_flag=True, help="Run the cases that find most faults.")
@click.option("--huge", is_flag=True, help="Add cases past 2^31 elements; they need gigabytes.")
@click.option("--rounds", type=int, help="Of each search of an op; 0 leaves searches out.")
@click.option("--ops", metavar="A,B", default="", help="Only these ops, or areas such as memory.")
@click.option("--case", metavar="ID", help="Only this case.")
@click.option(
    "--replay", type=click.Path(path_type=Path), help="Only the calls that `run --compare` saved."
)
@click.option(
    "--model", type=click.Path(path_type=Path), help="Only this ONNX model's calls and subgraphs."
)
@model_inputs
@click.option(
    "--replays",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder for the replay files of a model's failures; by default this one.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--jobs", type=click.IntRange(1, 256), help="Workers; by default one for each CPU.")
@click.option("--timeout", type=float, default=120, show_default=True, help="Seconds for one case.")
@click.option("--require", type=click.Choice(LEVELS, False), help="Fail without this level.")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="Expected failures and wider bounds; by default ./conformance.toml, if there is one.",
)
@plugin_options
@output_file("--json", "json_file", "Write the report as JSON.")
@output_file("--junit", "junit_file", "Write the report as JUnit XML.")
@output_file("--html", "html_file", "Write the report as one HTML page.")
def check(target: str, ops: str, config: Path | None, **arguments: Any) -> None:
    """Certify a plugin. TARGET is its name, a device, or the path of a library or a .py file."""
    if config is None and Path("conformance.toml").exists():
        config = Path("conformance.toml")
    written = {f"--{kind}": arguments.pop(f"{kind}_file") for kind in _FORMATS}
    files.check_outputs(written, filter(None, (config, arguments["replay"])))
    files.check_outputs(written, arguments["inputs"].values())
    files.check_outputs(written, models.files_of(arguments["model"]) if arguments["model"] else ())
    files.check_outputs(
        written, runner.files_of(target, arguments["options"], arguments["timeout"])
    )
    groups = ops.replace(",", " ").split()
    with _progress() as progress:
        report = conformance.check(
            target, ops=groups, config=config, progress=progress, **arguments
        )
    for path, text_of in zip(written.values(), _FORMATS.values(), strict=True):
        if path:
            files.write_text(path, text_of(report))
    click.echo(render.as_text(report.to_json()))
    sys.exit(0 if report.ok else 1)
