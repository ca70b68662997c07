"""`device-sdk ops`: the op reference, straight from the catalogue."""

import re
import textwrap
from collections.abc import Sequence

import click

from device_sdk import dtypes
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.ops.definition import Input, OpDef
from device_sdk.ops.evaluation import primitives_of
from device_sdk.ops.sampling import Draw
from device_sdk.runtime.discovery import open_target

_KINDS = {
    "primitive": "primitive",
    "composite": "composite",
    "host": "optional, with no decomposition",
    "custom": "custom",
}
_HEADINGS = {
    "primitive": "Primitives",
    "composite": "Composites",
    "host": "Optional ops with no decomposition",
    "custom": "Custom ops",
}
_INTRODUCTION = """\
# Op reference

`device-sdk ops --markdown` writes this page from the catalogue; `device-sdk ops NAME` shows one op.

Each op is described as a kernel sees it: operands and attributes come in the order given here, and
the host has promoted and broadcast. In the ABI a name has the prefix `dsdk.`. A plugin that has all
the primitives can run every composite, as its decomposition.
[Conformance](conformance.md#error-bounds) explains the terms of the bounds."""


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
    used = set[str]().union(*(primitives_of(op, *sample) for sample in samples))
    return f"{', '.join(sorted(used))} (in {dtype})"


def _fields(op: OpDef) -> dict[str, str]:
    fields = {
        "inputs": "; ".join(map(_operand, op.inputs)),
        "outputs": ", ".join(op.outputs),
        "attributes": ", ".join(f"{name} ({kind})" for name, kind in op.attributes.items()),
        "dtypes": ", ".join(map(str, op.dtypes)),
        "bound": str(op.bound),
        "decomposes into": _parts(op) if op.decomposition else "",
    }
    return {name: text for name, text in fields.items() if text}


def _entry(op: OpDef) -> str:
    lines = [op.doc, *(f"{name}: {text}" for name, text in _fields(op).items())]
    body = (
        textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ") for line in lines
    )
    return "\n".join([f"{op.qualified_name}, version {op.version}, {_KINDS[op.kind]}", *body])


def _escaped(text: str) -> str:
    """Markdown for `text`. An underscore within a word is no markup."""
    return re.sub(r"[\\`*\[\]<&~$]|\b_|_\b", r"\\\g<0>", text)


def _page(ops: Sequence[OpDef]) -> str:
    groups = {title: [op for op in ops if op.kind == kind] for kind, title in _HEADINGS.items()}
    groups = {title: group for title, group in groups.items() if group}
    index = [
        f"| {title} | {', '.join(f'[{op.name}](#{op.name})' for op in group)} |"
        for title, group in groups.items()
    ]
    blocks = [_INTRODUCTION, "\n".join(["| Kind | Ops |", "|---|---|", *index])]
    for title, group in groups.items():
        blocks.append(f"## {title}")
        for op in group:
            fields = {"version": str(op.version)} | _fields(op)
            items = (f"- {name}: {_escaped(text)}" for name, text in fields.items())
            blocks += [f"### {op.name}", _escaped(op.doc), "\n".join(items)]
    return "\n\n".join(blocks)


def _find(name: str) -> OpDef:
    plugin, dot, _ = name.partition(".")
    known = open_target(plugin, {})._plugin.custom_ops() if dot else CATALOGUE
    if name not in known:
        raise InvalidArgumentError(f"there is no op {name!r}. {suggestion(name, known)}")
    return known[name]


@click.command()
@click.argument("names", nargs=-1)
@click.option("--primitives", is_flag=True, help="Show the primitives.")
@click.option("--markdown", is_flag=True, help="Print a Markdown page.")
def ops(names: tuple[str, ...], primitives: bool, markdown: bool) -> None:
    """Show ops as a kernel sees them: the catalogue's, or those named. PLUGIN.OP is a custom op."""
    names += PRIMITIVES * primitives
    wanted = [_find(name.lower().removeprefix("dsdk.")) for name in names or CATALOGUE]
    click.echo(_page(wanted) if markdown else "\n\n".join(map(_entry, wanted)))
