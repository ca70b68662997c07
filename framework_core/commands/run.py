"""`device-sdk run`."""

import contextlib
import sys
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

import framework_core as fc
from device_sdk.host import Device, FallbackWarning, HostArray, Layout, dtypes, files, views
from device_sdk.host.backends import fallback_reasons
from device_sdk.host.commands import output_file
from framework_core.commands.inputs import ModelArguments, model_options


def _save(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """As numpy.savez, which cannot take every name. The format has no bfloat16."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(np.float32) if array.dtype == dtypes.bfloat16 else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)


def _arrays(results: Mapping[str, Any]) -> Iterator[tuple[str, HostArray]]:
    """A sequence's elements are numbered, and an empty optional is left out."""
    from framework_core.onnx import packed

    for name, x in results.items():
        if isinstance(x, list):
            yield from _arrays({f"{name}[{i}]": item for i, item in enumerate(x)})
        elif isinstance(x, packed.PackedTensor):
            yield name, x.numpy().astype(packed.wider(x.dtype))
        elif x is not None:
            yield name, x.numpy()


def _report_outputs(results: Mapping[str, HostArray]) -> None:
    for name, array in results.items():
        head = np.array2string(dtypes.widen(array.reshape(-1)[:4]), precision=5)[1:-1]
        described = views.describe(Layout(array.dtype, array.shape))
        click.echo(f"output {name}: {described} {head}{' ...' * (array.size > 4)}")


def _report_fallbacks(device: Device, before: Mapping[str, int]) -> None:
    counts = Counter(device.fallback_counts()) - Counter(before)
    click.echo(f"{sum(counts.values())} calls fell back to the host{':' if counts else '.'}")
    for op, count in sorted(counts.items(), key=lambda item: -item[1]):
        click.echo(f"  {op:<16}{count:>6}  {fallback_reasons(device)[op]}")


@click.command()
@model_options
@output_file("--output", "output", "Save the outputs as an .npz file.")
@click.option("--strict", is_flag=True, help="Make host fallback an error.")
@click.option("--compare", is_flag=True, help="Check each op, and save the first that is wrong.")
@output_file("--trace", "trace", "Profile a second run, and save a trace for Perfetto.")
def run(output: Path | None, strict: bool, compare: bool, trace: Path | None, **given: Any) -> None:
    """Run an ONNX model on a device, and report what fell back to the host."""
    from device_sdk.host import tools

    model, inputs = ModelArguments(**given).load({"--output": output, "--trace": trace})
    device, before, start = model.device, model.device.fallback_counts(), time.perf_counter()
    warnings.simplefilter("ignore", FallbackWarning)  # the report says it all

    def once() -> dict[str, HostArray]:
        with fc.fallback("error") if strict else contextlib.nullcontext():
            return dict(_arrays(model.run(inputs)))

    comparison = tools.compare(device)
    try:
        with comparison if compare else contextlib.nullcontext():
            results = once()
    except tools.MismatchError as error:
        click.echo(error)
        sys.exit(1)
    _report_outputs(results)
    included = "planning and comparing" if compare else "planning"
    click.echo(
        f"Ran on {device} in {(time.perf_counter() - start) * 1000:.0f} ms, {included} included."
    )
    if compare:
        click.echo(f"Launches on the device that are within their bounds: {comparison.checked}.")
    _report_fallbacks(device, before)
    if output:
        _save(output, results)
    if trace:
        if compare:
            once()  # it is planned again, now without the checks
        with tools.profile(device) as profile:
            once()
        profile.write_trace(trace)
        click.echo(f"\n{profile.table()}\nThe trace of a second run is in {trace}.")
