"""Compiles plugins: the specimen, as it is or with edits, and any other."""

import os
import re
import sys
from pathlib import Path

from support import ROOT, run

SPECIMEN = Path(__file__).parent / "specimen"
_objects = {}  # an edit leaves most of the specimen's files as they were


def build(*command, **keywords):
    """Runs a build tool, without the sanitizer that the tests may be running under."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(*command, env={"LD_PRELOAD": "", "PATH": path}, **keywords)


def edited(sources, edits):
    """Applies `old: new` pairs. Each old text, whatever its spacing, occurs exactly once."""
    sources = dict(sources)
    for old, new in edits.items():
        pattern = re.compile(r"[\s\\]*".join(map(re.escape, re.findall(r"\w+|\S", old))))
        found = [name for name, text in sources.items() for _ in pattern.finditer(text)]
        assert len(found) == 1, f"{old!r} occurs in {found}"
        sources[found[0]] = pattern.sub(lambda _, new=new: new, sources[found[0]])
    return sources


def build_specimen(folder, edits=None, flags=()):
    folder.mkdir(parents=True, exist_ok=True)
    sources = {path.name: path.read_text() for path in SPECIMEN.iterdir()}
    sources = edited(sources, edits or {})
    for name, text in sources.items():
        (folder / name).write_text(text)
    library = folder / "libspecimen.so"
    include = f"-I{ROOT / 'device_sdk' / 'include'}"
    strict = () if edits else ("-Wall", "-Wno-unused-variable", "-Werror")
    options = ("-shared", "-fPIC", "-O1", "-fvisibility=hidden", "-pthread", *strict, *flags)
    objects = []
    for path in sorted(folder.glob("*.c")):
        key = (sources[path.name], sources["specimen.h"], tuple(flags))
        if key not in _objects or not edits:
            build("cc", *options, include, "-c", path, "-o", path.with_suffix(".o"))
            _objects[key] = path.with_suffix(".o").read_bytes()
        objects.append(path.with_suffix(".o"))
        objects[-1].write_bytes(_objects[key])
    build("cc", *options, *objects, "-o", library, "-lm")
    return library
