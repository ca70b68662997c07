"""`device-sdk run`. It joins the command line through an entry point."""

import contextlib
import re
import time
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

import framework_core as fc
from device_sdk import Device, FallbackWarning, InvalidArgumentError, dtypes, files
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.cli.common import output_file, plugin_options
from device_sdk.dtypes import HostArray, Shape
from device_sdk.errors import suggestion
from device_sdk.runtime.discovery import default_device, open_target

if TYPE_CHECKING:
    from framework_core.onnx import TensorSpec

_MADE_UP_LIMIT = 2**28  # elements


def _by_name(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals or name in named:
            raise InvalidArgumentError(f"{flag} {name}: write NAME=VALUE, once for each input")
        named[name] = value
    return named


def _read_array(path: str) -> HostArray:
    """Mapped first, so that a header which promises more than the file holds is refused."""
    try:
        return np.array(np.lib.format.open_memmap(Path(path).expanduser(), mode="r"))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, OverflowError, SyntaxError) as error:
        raise InvalidArgumentError(f"{path} is not a whole .npy file of numbers: {error}") from None


def _shape(name: str, spec: "TensorSpec", text: str | None) -> Shape:
    if text is not None:
        if not re.fullmatch(r"(\d{1,18}([x,]\d{1,18})*)?", text.lower().replace(" ", "")):
            raise InvalidArgumentError(f"--shape {name}={text}: write a shape such as 1x128")
        return tuple(map(int, re.findall(r"\d+", text)))
    fixed = tuple(n for n in spec.shape or () if isinstance(n, int))
    if fixed != spec.shape:
        example = "x".join(str(n if isinstance(n, int) else 1) for n in spec.shape or (1, 128))
        raise InvalidArgumentError(
            f"the input {name} is {spec}: give --input {name}=FILE.npy, or --shape {name}={example}"
        )
    return fixed


def _made_up(name: str, spec: "TensorSpec", text: str | None) -> HostArray:
    """Seeded normal values for floats. Integers are 1, which suits ids and masks alike."""
    layout = Layout(spec.dtype, _shape(name, spec, text))
    if layout.size > _MADE_UP_LIMIT:
        raise InvalidArgumentError(f"{name}: at most {_MADE_UP_LIMIT} elements can be made up")
    click.echo(f"input {name}: {views.describe(layout)}, made up")
    if spec.dtype not in dtypes.FLOATS:
        return np.ones(layout.shape, spec.dtype)
    return np.asarray(np.random.default_rng(0).standard_normal(layout.shape)).astype(spec.dtype)


def _save(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """As numpy.savez, which cannot take every name. The format has no bfloat16."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(np.float32) if array.dtype == dtypes.bfloat16 else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)


def _report_fallbacks(device: Device) -> None:
    counts = device.fallback_counts()
    click.echo(f"{sum(counts.values())} calls fell back to the host{':' if counts else '.'}")
    for op, count in sorted(counts.items(), key=lambda item: -item[1]):
        click.echo(f"  {op:<16}{count:>6}  {device._fallback_reasons[op]}")


@click.command()
@click.argument("model_path", metavar="MODEL.onnx", type=click.Path(path_type=Path))
@click.option("--device", "target", metavar="D", help="A device, or the path of a plugin's file.")
@click.option("--input", "paths", multiple=True, metavar="NAME=F.npy", help="An input's values.")
@click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="Make up an input of this shape."
)
@output_file("--output", "output", "Save the outputs as an .npz file.")
@click.option("--strict", is_flag=True, help="Make host fallback an error.")
@plugin_options
def run(
    model_path: Path, target: str | None, paths: Sequence[str], shapes: Sequence[str],
    output: Path | None, strict: bool, options: Mapping[str, str],
) -> None:  # fmt: skip
    """Run an ONNX model on a device, and report what fell back to the host."""
    from framework_core.onnx import load

    named_paths, named_shapes = _by_name("--input", paths), _by_name("--shape", shapes)
    for name in named_paths.keys() & named_shapes.keys():
        raise InvalidArgumentError(f"{name} has both --input and --shape")
    for source in (model_path, *map(Path, named_paths.values())):
        if output and output.exists() and source.exists() and output.samefile(source):
            raise InvalidArgumentError(f"--output would overwrite {source}")
    inputs = {name: _read_array(path) for name, path in named_paths.items()}
    device = open_target(target or default_device(), options)
    model = load(model_path, device)
    for name in (named_shapes.keys() | inputs.keys()) - model._specs.keys():
        hint = suggestion(name, model.inputs)
        raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
    for name, spec in model._specs.items():
        if name in named_shapes or (name in model.inputs and name not in inputs):
            inputs[name] = _made_up(name, spec, named_shapes.get(name))

    start = time.perf_counter()
    warnings.simplefilter("ignore", FallbackWarning)  # the report at the end says it all
    with fc.fallback("error") if strict else contextlib.nullcontext():
        results = {name: tensor.numpy() for name, tensor in model.run(inputs).items()}
    seconds = time.perf_counter() - start
    for name, array in results.items():
        head = np.array2string(dtypes.widen(array.reshape(-1)[:4]), precision=5)[1:-1]
        more = " ..." * (array.size > 4)
        click.echo(
            f"output {name}: {views.describe(Layout(array.dtype, array.shape))} {head}{more}"
        )
    click.echo(f"Ran on {device} in {seconds * 1000:.0f} ms, planning included.")
    _report_fallbacks(device)
    if output:
        _save(output, results)
