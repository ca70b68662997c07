"""What a compiled plugin relies on, as text, and what counts as a break of it.

An entry is a name and what is promised of it. Sizes and offsets come from the C compiler.
`PYTHONPATH=tests python -m support.abi_record` brings the record up to date, unless that would
drop a promise.
"""

import re
import sys
import tempfile
from pathlib import Path

from device_sdk.abi import HEADER
from device_sdk.ops import CATALOGUE
from support import ROOT
from support.building import build

RECORD = ROOT / "tests" / "abi" / "record.txt"
HEADING = """\
# The ABI: constants, types, each field's offset, and the ops. Every line is a promise: add to it
# with `PYTHONPATH=tests python -m support.abi_record`, and never edit it by hand.
"""
MINOR = "DSDK_ABI_MINOR"
#: That of the latest release. The one after it may still grow.
RELEASED_MINOR = "0"


def _code(header):
    return re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)


def _tidy(text):
    return " ".join(text.split())


def structs(header):
    """Each struct's declarations, by the name of the field."""
    found = {}
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", _code(header), re.DOTALL):
        fields = found[struct] = {}
        for text in map(_tidy, body.split(";")[:-1]):
            if function := re.search(r"\(\*(\w+)\)", text):
                fields[function[1]] = text
            else:
                kind, names = re.fullmatch(r"(.*?[ *])(\w+(?:\[\w+\]|(?:, \w+)*))", text).groups()
                fields |= {name.partition("[")[0]: kind + name for name in names.split(", ")}
    return found


def measure(header):
    """The offset and the size of each struct, and of each `struct.field`."""
    sizes = {}
    for struct, fields in structs(header).items():
        sizes[struct] = f"(size_t)0, sizeof({struct})"
        for name in fields:
            sizes[f"{struct}.{name}"] = f"offsetof({struct}, {name}), sizeof(({struct} *)0)->{name}"
    rows = ", ".join(f"{{{pair}}}" for pair in sizes.values())
    source = f"""{header}
static const size_t rows[][2] = {{{rows}}};
int main(void) {{
  for (int i = 0; i < {len(sizes)}; i++) printf("%zu %zu\\n", rows[i][0], rows[i][1]);
}}
"""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "measure")
        build("cc", "-x", "c", "-", "-o", program, input=source)
        lines = build(program).stdout.splitlines()
    return {name: tuple(map(int, x.split())) for name, x in zip(sizes, lines, strict=True)}


def header_entries(header):
    code, places = _code(header), measure(header)
    entries = dict(re.findall(r'^#define (DSDK_\w+) +(\d+|".*") *$', code, re.MULTILINE))
    for name in re.findall(r"^#define (DSDK_\w+)", code, re.MULTILINE):
        entries.setdefault(name, "macro")
    for kind, name in re.findall(r"^typedef ([\w ]+) (\w+);", code, re.MULTILINE):
        entries[name] = kind
    for struct, fields in structs(header).items():
        entries[struct] = f"{places[struct][1]} bytes"
        for name, text in fields.items():
            if name != "reserved":  # a later version may give it a name
                entries[f"{struct}.{name}"] = f"at {places[f'{struct}.{name}'][0]}, {text}"
    functions = r"^((?:DSDK_EXPORT|static inline) [^(]*?(\w+)\([^)]*\))"
    return entries | {name: _tidy(text) for text, name in re.findall(functions, code, re.MULTILINE)}


def _operand(operand):
    traits = [name for name in ("optional", "scalar", "in_place") if getattr(operand, name)]
    return " ".join([*traits, operand.name])


def op_entries(catalogue):
    entries = {}
    for _, op in sorted(catalogue.items()):
        attributes = [f"{name}={kind}" for name, kind in op.attributes.items()]
        arguments = ", ".join([*map(_operand, op.inputs), *attributes])
        entries[f"{op.qualified_name} v{op.version}"] = f"({arguments}) -> {', '.join(op.outputs)}"
    primitives = sorted(name for name, op in catalogue.items() if op.kind == "primitive")
    return entries | {"primitives": " ".join(primitives)}


def current():
    return header_entries(HEADER.read_text()) | op_entries(CATALOGUE)


def recorded():
    lines = RECORD.read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if not line.startswith("#"))


def breaks(old, new):
    """What a plugin that was compiled against `old` could trip over in `new`."""
    is_later = int(new.get(MINOR, 0)) > int(old[MINOR])
    found = [f"{name} was removed" for name in old if name not in new]
    for name, text in new.items():
        if name not in old:
            if not is_later:
                found.append(f"{name} is new, so {MINOR} must rise")
        elif text != old[name]:
            may_grow = name == MINOR or f"{name}.size" in old
            if not (is_later and may_grow and int(text.split()[0]) > int(old[name].split()[0])):
                found.append(f"{name} changed from `{old[name]}` to `{text}`")
    return found


def write(entries):
    if RECORD.exists() and (problems := breaks(recorded() | {MINOR: RELEASED_MINOR}, entries)):
        sys.exit("\n".join(["The record is unchanged, because promises would break:", *problems]))
    RECORD.write_text(HEADING + "".join(f"{name}: {text}\n" for name, text in entries.items()))


if __name__ == "__main__":
    write(current())
