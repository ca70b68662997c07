"""`device-sdk tune`."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from device_sdk import files
from device_sdk.tuner import history, trials
from device_sdk.tuner.search import Search, size
from device_sdk.tuner.space import ParallelLayout, Space
from device_sdk.tuner.trials import Command, Result

_COUNT = click.IntRange(1, 2**31)
_RECOMPUTE = {"both": (False, True), "no": (False,), "yes": (True,)}
#: If this many fail before any has done otherwise, the fault is likely to be the command's.
_PATIENCE = 3
_GO_ON = "Run this again to go on."


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> Sequence[int]:
    return [_COUNT(x, option, context) for x in text.split(",")] if text else ()


def _bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(?:iB)?)?", text, re.IGNORECASE)
    if found and (count := int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))):
        return count
    raise click.BadParameter(f"{text!r} is not a size such as 1000000, 512M or 1.5GiB")


def _outcome(result: Result) -> list[str]:
    figure = "" if result.metric is None else f"{result.metric:.4g}"
    peak = "" if result.peak_memory is None else size(result.peak_memory)
    return [figure, peak, result.status + f": {result.note}" * bool(result.note)]


def _table(search: Search) -> str:
    rows = [["data", "tensor", "pipeline", "micro-batch", "recompute", "metric", "peak memory", ""]]
    for x in dict.fromkeys([*search.ranking(), *search.results]):
        rows.append(
            [*map(str, x[:-1]), "yes" if x.recompute else "no", *_outcome(search.results[x])]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return "\n".join("  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--devices", type=_COUNT, required=True, help="How many the job has.")
@click.option("--batch", type=_COUNT, required=True, help="Samples in a step, over all devices.")
@click.option("--data", callback=_counts, metavar="A,B", help="Degrees of data parallelism.")
@click.option("--tensor", callback=_counts, metavar="A,B", help="Degrees of tensor parallelism.")
@click.option("--pipeline", callback=_counts, metavar="A,B", help="Numbers of pipeline stages.")
@click.option("--micro-batch", callback=_counts, metavar="A,B", help="Sizes of a micro-batch.")
@click.option("--recompute", type=click.Choice(list(_RECOMPUTE)), default="both", show_default=True)
@click.option("--heads", type=_COUNT, help="A number that the tensor degree must divide.")
@click.option("--layers", type=_COUNT, help="A number that the pipeline degree must divide.")
@click.option("--memory-limit", callback=_bytes, metavar="SIZE", help="What one device may use.")
@click.option(
    "--state",
    callback=_bytes,
    metavar="SIZE",
    help="The weights, gradients and optimiser state of the whole model, unless they are sharded.",
)
@click.option("--metric", default=trials.STEP_TIME, metavar="REGEX", help="Finds a step's figure.")
@click.option("--maximize", is_flag=True, help="The figure is a rate, and not a time.")
@click.option("--memory", default=trials.PEAK_MEMORY, metavar="REGEX", help="Finds the peak bytes.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e7, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="For one trial.",
)
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="tuning",
    show_default=True,
    help="For the record and the logs. A tuning resumes from it.",
)
@click.option("--max-trials", type=click.IntRange(0), help="Start at most this many in this run.")
@click.option("--retry", is_flag=True, help="Run again the trials that did not succeed.")
@click.option("--exhaustive", is_flag=True, help="Prune nothing.")
def tune(command: tuple[str, ...], **given: Any) -> None:
    """Find the fastest parallel layout for a training command.

    In COMMAND, {data}, {tensor}, {pipeline}, {micro_batch}, {recompute}, {accumulation}, {batch},
    {devices}, {folder} and {port} stand for each trial's values. It should train for a few steps,
    and print `step_time SECONDS` for each, and `peak_memory BYTES`.
    """
    if given["state"] and not given["memory_limit"]:
        raise click.UsageError("--state needs --memory-limit")
    given["recompute"] = _RECOMPUTE[given["recompute"]]
    space = Space(**{name: given[name] for name in Space.__dataclass_fields__})
    count = len(space.layouts())
    job = Command(command, space, *(given[x] for x in ("timeout", "metric", "memory", "maximize")))
    search = Search(space, *(given[x] for x in ("maximize", "memory_limit", "state", "exhaustive")))
    folder = files.expanded(given["output_dir"])
    with history.opened(folder, job) as record:
        _search(search, job, record, given["max_trials"], retry=given["retry"])
        best = next(iter(search.ranking()), None)
        record.save(best)
    click.echo(_table(search))
    if untried := count - len(search.results):
        is_broken = _all_failed(record) and len(record.trials) >= _PATIENCE
        advice = "Every trial has failed: check the command." if is_broken else _GO_ON
        click.echo(f"\n{untried} of {count} layouts are untried. {advice}")
    if best is None:
        click.echo(f"\nNo layout has succeeded. The logs are in {folder}.")
        sys.exit(1)
    click.echo(f"\nThe best is {best.name}:\n  {shlex.join(job.filled(best))}")


def _all_failed(record: history.History) -> bool:
    return all(x.status == "failed" for x in record.trials.values())


def _search(
    search: Search, job: Command, record: history.History, limit: int | None, *, retry: bool
) -> None:
    started: list[Result] = []

    def trial(layout: ParallelLayout) -> Result | None:
        known = record.trials.get(layout)
        is_hopeless = len(started) >= _PATIENCE and _all_failed(record)
        if (known and (known.status == "ok" or not retry)) or len(started) == limit or is_hopeless:
            return known
        click.echo(f"{layout.name}: ", nl=False, err=True)
        started.append(result := job.run(layout, record.folder_for(layout)))
        record.trials[layout] = result
        record.save()
        click.echo(", ".join(filter(None, _outcome(result))), err=True)
        return result

    search.run(trial)
