"""A model and its inputs, from a command's arguments."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from device_sdk.host import HostArray, InvalidArgumentError, Layout, Shape, dtypes, files, views
from device_sdk.host.arguments import suggestion
from device_sdk.host.backends import open_device
from device_sdk.host.commands import model_inputs, plugin_options
from framework_core.io import npy

if TYPE_CHECKING:
    from framework_core.onnx import Model, TensorSpec
    from framework_core.onnx.specs import Spec

_GENERATED_LIMIT = 2**28  # elements
#: 1x128, and as Python prints a shape: (1, 128), [1, 128], (128,).
_SHAPE = re.compile(r"[(\[]? ?(\d{1,18}( ?[xX,*\u00d7 ] ?\d{1,18})*,?)? ?[)\]]?")

model_argument = click.argument("model_path", metavar="MODEL.onnx", type=click.Path(path_type=Path))
device_option = click.option(
    "--device", "target", metavar="D", help="A device, or the path of a plugin's file."
)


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


def _generate_input(name: str, spec: "TensorSpec", text: str | None) -> HostArray:
    """Normal values for floats, seeded by name. Integers are 1, which suits ids and masks alike."""
    layout = Layout(spec.dtype, _shape(name, spec, text))
    if math.prod(filter(None, layout.shape)) > _GENERATED_LIMIT:
        raise InvalidArgumentError(f"{name}: at most {_GENERATED_LIMIT} elements can be made up")
    click.echo(f"input {name}: {views.describe(layout)}, made up")
    if spec.dtype not in dtypes.FLOATS:
        return np.ones(layout.shape, spec.dtype)
    rng = np.random.default_rng(list(name.encode()))
    return np.asarray(rng.standard_normal(layout.shape, np.float32)).astype(spec.dtype, copy=False)


def _converted(given: HostArray, name: str, spec: "TensorSpec", path: str) -> HostArray:
    values, kept = npy.convert(given, spec.dtype)
    if not kept.all():
        where = np.unravel_index(np.argmin(kept), kept.shape)
        raise InvalidArgumentError(
            f"{path} holds {given[where]} at {list(map(int, where))}, which does not fit "
            f"{spec.dtype}: the input {name!r} is {spec}"
        )
    return values


def _stand_in(spec: "Spec") -> tuple["TensorSpec", Callable[[HostArray], Any]]:
    """The array that stands for an input of any kind, and what makes the input of it.

    A sequence's elements lie along its first axis. A packed type's values are int8 or float32.
    """
    from framework_core.onnx import OptionalSpec, SequenceSpec, packed

    if isinstance(spec, OptionalSpec):
        return _stand_in(spec.element)
    if isinstance(spec, SequenceSpec):
        shape = spec.element.shape
        stacked = spec.element._replace(shape=None if shape is None else (None, *shape))
        return stacked, lambda x: list(x) if x.ndim else x
    if spec.dtype in packed.BITS:
        return spec._replace(dtype=packed.wider(spec.dtype)), np.ndarray.tolist
    return spec, lambda x: x


def model_options(command: Any) -> Any:
    """Gives a command the fields of `ModelArguments` as keywords."""
    return model_argument(device_option(model_inputs(plugin_options(command))))


@dataclass(frozen=True)
class ModelArguments:
    """What `model_options` collects from the command line."""

    model_path: Path
    target: str | None
    inputs: Mapping[str, str]
    shapes: Mapping[str, str]
    options: Mapping[str, str]

    def load(self, written: Mapping[str, Path | None]) -> tuple["Model", dict[str, Any]]:
        """The model on its device, and its inputs. `written` has the output files by flag."""
        from framework_core.onnx import OptionalSpec, load, reader

        paths, shapes = self.inputs, self.shapes
        for name in paths.keys() & shapes.keys():
            raise InvalidArgumentError(f"{name} has both --input and --shape")
        files.check_outputs(written, paths.values())
        files.check_outputs(written, reader.files_of(files.expanded(self.model_path)))
        inputs = {name: npy.read(path) for name, path in paths.items()}
        device = open_device(self.target, self.options)
        files.check_outputs(written, files.files_of(device))
        model = load(self.model_path, device)
        stand_ins = {name: _stand_in(spec) for name, spec in model._specs.items()}
        specs = {name: spec for name, (spec, _) in stand_ins.items()}
        needed = {name for name, spec in model.inputs.items() if not isinstance(spec, OptionalSpec)}
        for name in (shapes.keys() | inputs.keys()) - specs.keys():
            hint = suggestion(name, model.inputs)
            raise InvalidArgumentError(f"the model has no input {name!r}. {hint}")
        for name, spec in specs.items():
            if name in inputs:
                inputs[name] = _converted(inputs[name], name, spec, paths[name])
            elif name in shapes or name in needed:
                # One --shape serves every input that is declared alike, as a mask is like its ids.
                alike = (text for other, text in shapes.items() if specs[other].shape == spec.shape)
                text = shapes.get(name, next(alike, None) if spec.shape else None)
                inputs[name] = _generate_input(name, spec, text)
        return model, {name: stand_ins[name][1](x) for name, x in inputs.items()}
