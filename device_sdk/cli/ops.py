"""`device-sdk ops`: the op reference, straight from the catalogue."""

import textwrap

import click

from device_sdk import dtypes
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.ops.definition import Input, OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.runtime import planner

_KINDS = {
    "primitive": "primitive",
    "composite": "composite",
    "host": "optional, with no decomposition",
}


def _operand(spec: Input) -> str:
    traits = {
        "optional": spec.optional,
        "may be a host scalar": spec.scalar,
        "may be the output": spec.in_place,
        "indices": spec.indexes,
    }
    listed = ", ".join(trait for trait, present in traits.items() if present)
    return f"{spec.name} ({listed})" if listed else spec.name


def _parts(op: OpDef) -> str:
    """What its decomposition uses, over a few samples."""
    dtype = dtypes.float32 if dtypes.float32 in op.dtypes else op.dtypes[0]
    samples = (op.sample(Draw([turn], "small", "plain", turn), dtype) for turn in range(12))
    used = set[str]().union(*(planner.primitives_of(op, *sample) for sample in samples))
    return f"{', '.join(sorted(used))} (in {dtype})"


def _entry(op: OpDef) -> str:
    fields = {
        "inputs": "; ".join(map(_operand, op.inputs)),
        "outputs": ", ".join(op.outputs),
        "attributes": ", ".join(f"{name} ({kind})" for name, kind in op.attributes.items()),
        "dtypes": ", ".join(map(str, op.dtypes)),
        "bound": str(op.bound),
        "decomposes into": _parts(op) if op.decomposition else "",
    }
    lines = [op.doc, *(f"{name}: {text}" for name, text in fields.items() if text)]
    body = (
        textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ") for line in lines
    )
    return "\n".join([f"{op.qualified_name}, version {op.version}, {_KINDS[op.kind]}", *body])


@click.command()
@click.argument("names", nargs=-1)
@click.option("--primitives", is_flag=True, help="Show the primitives.")
def ops(names: tuple[str, ...], primitives: bool) -> None:
    """Show ops as a kernel sees them: all of them, or those named."""
    names += PRIMITIVES * primitives
    wanted = [name.lower().removeprefix("dsdk.") for name in names] or list(CATALOGUE)
    for name in wanted:
        if name not in CATALOGUE:
            raise InvalidArgumentError(f"there is no op {name!r}. {suggestion(name, CATALOGUE)}")
    click.echo("\n\n".join(_entry(CATALOGUE[name]) for name in wanted))
