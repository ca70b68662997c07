"""A model and its inputs, from a command's arguments."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from device_sdk.host import HostArray, InvalidArgumentError, Layout, Shape, dtypes, files, views
from device_sdk.host.arguments import suggestion
from device_sdk.host.backends import open_device
from device_sdk.host.commands import plugin_options
from framework_core.io import npy

if TYPE_CHECKING:
    from framework_core.onnx import Model, TensorSpec

_MADE_UP_LIMIT = 2**28  # elements
#: 1x128, and as Python prints a shape: (1, 128), [1, 128], (128,).
_SHAPE = re.compile(r"[(\[]? ?(\d{1,18}( ?[xX,*\u00d7 ] ?\d{1,18})*,?)? ?[)\]]?")

model_argument = click.argument("model_path", metavar="MODEL.onnx", type=click.Path(path_type=Path))
device_option = click.option(
    "--device", "target", metavar="D", help="A device, or the path of a plugin's file."
)


def _by_name(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals or name in named:
            raise InvalidArgumentError(f"{flag} {name}: write NAME=VALUE, once for each input")
        named[name] = value
    return named


def _shape(name: str, spec: "TensorSpec", text: str | None) -> Shape:
    if text is not None:
        found = _SHAPE.fullmatch(" ".join(text.split()))
        if not found:
            raise InvalidArgumentError(f"--shape {name}={text:.80}: write a shape such as 1x128")
        return tuple(map(int, re.findall(r"\d+", text)))
    fixed = tuple(n for n in spec.shape or () if isinstance(n, int))
    if fixed != spec.shape:
        example = "x".join(str(n if isinstance(n, int) else 1) for n in spec.shape or (1, 128))
        raise InvalidArgumentError(
            f"the input {name} is {spec}: give --input {name}=FILE.npy, or --shape {name}={example}"
        )
    return fixed


def _made_up(name: str, spec: "TensorSpec", text: str | None) -> HostArray:
    """Normal values for floats, seeded by name. Integers are 1, which suits ids and masks alike."""
    layout = Layout(spec.dtype, _shape(name, spec, text))
    if math.prod(filter(None, layout.shape)) > _MADE_UP_LIMIT:
        raise InvalidArgumentError(f"{name}: at most {_MADE_UP_LIMIT} elements can be made up")
    click.echo(f"input {name}: {views.describe(layout)}, made up")
    if spec.dtype not in dtypes.FLOATS:
        return np.ones(layout.shape, spec.dtype)
    rng = np.random.default_rng(list(name.encode()))
    return np.asarray(rng.standard_normal(layout.shape, np.float32)).astype(spec.dtype, copy=False)


def _converted(given: HostArray, name: str, spec: "TensorSpec", path: str) -> HostArray:
    values, kept = npy.fitted(given, spec.dtype)
    if not kept.all():
        where = np.unravel_index(np.argmin(kept), kept.shape)
        raise InvalidArgumentError(
            f"{path} holds {given[where]} at {list(map(int, where))}, which does not fit "
            f"{spec.dtype}: the input {name!r} is {spec}"
        )
    return values


def model_options(command: Any) -> Any:
    """The arguments of `open_model`, but for `written`."""
    decorators = (
        model_argument,
        device_option,
        click.option(
            "--input", "paths", multiple=True, metavar="NAME=F.npy", help="An input's values."
        ),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            metavar="NAME=1x128",
            help="Make up an input of this shape.",
        ),
        plugin_options,
    )
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def open_model(
    model_path: Path, target: str | None, paths: Sequence[str], shapes: Sequence[str],
    options: Mapping[str, str], written: Mapping[str, Path | None],
) -> tuple["Model", dict[str, HostArray]]:  # fmt: skip
    """The model on its device, and its inputs. `written` has the command's output files by flag."""
    from framework_core.onnx import load, reader

    named_paths, named_shapes = _by_name("--input", paths), _by_name("--shape", shapes)
    for name in named_paths.keys() & named_shapes.keys():
        raise InvalidArgumentError(f"{name} has both --input and --shape")
    files.check_outputs(written, named_paths.values())
    files.check_outputs(written, reader.files_of(files.expanded(model_path)))
    inputs = {name: npy.read(path) for name, path in named_paths.items()}
    device = open_device(target, options)
    files.check_outputs(written, files.files_of(device))
    model = load(model_path, device)
    for name in (named_shapes.keys() | inputs.keys()) - model._specs.keys():
        hint = suggestion(name, model.inputs)
        raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
    for name, spec in model._specs.items():
        if name in inputs:
            inputs[name] = _converted(inputs[name], name, spec, named_paths[name])
        elif name in named_shapes or name in model.inputs:
            # One --shape serves every input that is declared alike, as a mask is like its ids.
            alike = (
                text
                for other, text in named_shapes.items()
                if model._specs[other].shape == spec.shape
            )
            inputs[name] = _made_up(
                name, spec, named_shapes.get(name, next(alike, None) if spec.shape else None)
            )
    return model, inputs
