"""The public surface as text, and what counts as a break of it.

An entry is a name and what is promised of it. `python tests/support/surface.py` records what the
docs show. It records a break only if the changelog's next release has an upgrade step for it.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import tomllib
import typing
from pathlib import Path

import click
import numpy as np

from device_sdk import _native
from device_sdk.cli import main
from device_sdk.ops import CATALOGUE
from device_sdk.runtime.discovery import registry

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests" / "public_api.txt"
CHANGELOG = ROOT / "CHANGELOG.md"
HEADING = """\
# What the user docs have shown, as docs/api.md explains. Update it with
# `python tests/support/surface.py`, and never edit it by hand.
"""
PACKAGES = ("device_sdk", "framework_core")
#: The classes that users get from a function, whose constructors are therefore not promised.
HANDED_OUT = (
    "Comparison",
    "Coverage",
    "CustomOp",
    "Device",
    "Event",
    "Group",
    "Model",
    "Pending",
    "Profile",
    "Report",
    "Static",
    "Stream",
)

#: The special methods that make an object usable in some way. The others are housekeeping.
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_PROTOCOLS = (
    "call enter exit len iter getitem setitem contains str format copy deepcopy eq ne lt le gt ge "
    "neg pos abs invert bool int float complex index array array_namespace dlpack dlpack_device"
)
_SPECIAL = {f"__{name}__" for name in _PROTOCOLS.split()} | {
    f"__{way}{name}__" for name in _OPERATORS.split() for way in ("", "r", "i")
}


def is_ours(value):
    return inspect.isclass(value) and value.__module__.partition(".")[0] in PACKAGES


def module_rows():
    """The API page's row for each public module."""
    page = (ROOT / "docs" / "api.md").read_text()
    return dict(re.findall(rf"^\| `((?:{'|'.join(PACKAGES)})[\w.]*)` \|(.*)", page, re.MULTILINE))


def exported():
    """Every object in the `__all__` of a public module, by its full name."""
    modules = map(importlib.import_module, module_rows())
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


@functools.cache
def _definitions(path):
    return {x.name: x for x in ast.parse(path.read_text()).body if isinstance(x, ast.ClassDef)}


def _definition(kind):
    """The source of a class, or the stub of a native one."""
    if kind.__module__ == _native.__name__:
        return _definitions(ROOT / "device_sdk" / "_native.pyi")[kind.__name__]
    return _definitions(Path(inspect.getfile(kind)))[kind.__name__]


def members(kind, known=()):
    """The public members that a class has of its own or from bases that are not `known`.

    Each is a function or a property, or None for a plain attribute.
    """
    inherited = {x for base in kind.__mro__[1:] if base in known for x in base.__mro__}
    found = {}
    for base in reversed([x for x in kind.__mro__ if is_ours(x) and x not in inherited]):
        definition = _definition(base)
        for node in ast.walk(definition):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and getattr(node.value, "id", None) == "self":
                found.setdefault(node.attr, None)
        found |= dict.fromkeys(inspect.get_annotations(base))
        written = {x.name: x for x in definition.body if isinstance(x, ast.FunctionDef)}
        for name, value in vars(base).items():
            if name in _SPECIAL:
                if name in written or isinstance(value, _native.Op):
                    found[name] = value
            elif inspect.ismethoddescriptor(value) and base.__module__ == _native.__name__:
                found[name] = written.get(name)  # only some Pythons infer its signature
            elif inspect.isroutine(value) or isinstance(value, property):
                found[name] = value
            else:
                found[name] = None
    return {name: x for name, x in found.items() if name in _SPECIAL or not name.startswith("_")}


def _function_of(member):
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _has_constructor(kind):
    """Records with only keywords are results, and protocols describe other people's objects."""
    if (
        kind.__name__ in HANDED_OUT and not kind.__module__.startswith("device_sdk.plugin")
    ) or getattr(kind, "_is_protocol", False):
        return False
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    if fields and all(x.kw_only for x in fields):
        return False
    return inspect.isfunction(kind.__init__) and is_ours(_owner(kind, "__init__"))


def _owner(kind, name):
    return next(base for base in kind.__mro__ if name in vars(base))


def _classes_in(hint):
    if isinstance(hint, typing.TypeVar):
        hint = hint.__bound__
    parts = hint if isinstance(hint, list) else typing.get_args(hint)
    origin = typing.get_origin(hint) or hint
    return {x for part in parts for x in _classes_in(part)} | (
        {origin} if is_ours(origin) else set()
    )


def mentioned(value, names):
    """Our classes that the public annotations of a function or a class name."""
    if isinstance(value, _native.Op) or not (is_ours(value) or inspect.isroutine(value)):
        return set()
    if inspect.isroutine(value):
        source = inspect.unwrap(value)
        if not source.__module__.startswith(PACKAGES):
            return set()
        return _classes_in(
            [*typing.get_type_hints(source, localns=_missing(source, names)).values()]
        )
    own = members(value)
    functions = [*map(_function_of, own.values()), _has_constructor(value) and value.__init__]
    hints = typing.get_type_hints(value, localns=_missing(value, names))
    found = _classes_in([hint for name, hint in hints.items() if name in own])
    return found.union(*(mentioned(x, names) for x in functions if inspect.isfunction(x)))


def _missing(value, names):
    """Public classes that a module imports only for the type checker."""
    scope = vars(sys.modules[value.__module__])
    return {x.__name__: x for x in names.values() if is_ours(x) and x.__name__ not in scope}


def unnamed(names):
    """Our classes that users can get hold of through `names`, though they are not among them."""
    seen, waiting = {x for x in names.values() if is_ours(x)}, list(names.values())
    found = set()
    while waiting:
        new = mentioned(waiting.pop(), names) - seen - found
        found |= new
        waiting += new
    return found


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return value.name
    assert isinstance(value, int | float | str | tuple | None), f"{value!r} is not a plain default"
    return repr(value)


def signature(function, *, method=False):
    """Parameters' names, kinds and defaults. Annotations print differently in each Python."""
    if isinstance(function, _native.Op):
        count = len(CATALOGUE[function.__name__].inputs)
        return f"({', '.join(['x'] if count == 1 else [f'x{i + 1}' for i in range(count)])}, /)"
    if isinstance(function, ast.FunctionDef):
        return re.sub(r"self(, )?", "", f"({ast.unparse(function.args)})")
    parameters = [
        x.replace(
            annotation=x.empty,
            default=x.default if x.default is x.empty else _Text(_default(x.default)),
        )
        for x in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[method:]))


def _member(kind, name, member):
    if issubclass(kind, enum.Enum):
        return f"= {kind[name].value}"
    if dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__:
        return "field"
    if isinstance(member, property):
        return "attribute, writable" if member.fset else "attribute"
    if member is None or isinstance(member, functools.cached_property):
        return "attribute"
    if isinstance(member, _native.Op):
        return "operator"
    abstract = "abstract " * getattr(member, "__isabstractmethod__", False)
    return abstract + signature(_function_of(member), method=not isinstance(member, staticmethod))


def _class(name, kind, known):
    def public(base):
        standard = base.__module__ == "builtins" or base in (enum.Flag, enum.IntEnum)
        return base in known or (standard and base not in (object, BaseException))

    bases = sorted(x.__name__ for x in kind.__mro__[1:] if public(x))
    entries = {name: ", ".join(["class", *bases])}
    if issubclass(kind, enum.Enum):
        own = dict.fromkeys(kind.__members__)
    else:
        own = members(kind, known)
        if issubclass(kind, tuple):
            entries[name] += f", of ({' '.join(kind._fields)})"
        elif kind in known and _has_constructor(kind):
            entries[f"{name}.__init__"] = signature(kind.__init__, method=True)
    return entries | {f"{name}.{key}": _member(kind, key, own[key]) for key in sorted(own)}


def python_entries(names):
    """A class without a public name is listed as <Class>: only its members are promised."""
    known = {x for x in names.values() if is_ours(x)}
    entries = {}
    for name, value in names.items():
        if inspect.isclass(value):
            entries |= _class(name, value, known)
        else:
            entries[name] = signature(value) if callable(value) else "value"
    for kind in sorted(unnamed(names), key=lambda kind: kind.__name__):
        entries |= _class(f"<{kind.__name__}>", kind, known)
    return entries


def _parameter(x):
    facts = ["required"] * x.required + ["repeats"] * (x.multiple or x.nargs < 0)
    facts += [f"takes {choice}" for choice in getattr(x.type, "choices", ())]
    if getattr(x, "is_flag", False):
        return ", ".join(["switch", *facts])
    if isinstance(x.default, int | float | str) and x.default != "":
        facts.append(f"default {x.default}")
    return ", ".join(["value", *facts])


def command_entries(group=main):
    context = click.Context(group)
    commands = {
        f" {name}": group.get_command(context, name) for name in group.list_commands(context)
    }
    entries = {}
    for words, command in ({"": group} | commands).items():
        name = f"device-sdk{words}"
        entries[name] = "command"
        arguments = [x for x in command.params if isinstance(x, click.Argument)]
        for x in command.params:
            flags = [f"argument {arguments.index(x) + 1}"] if x in arguments else x.opts
            entries |= {f"{name} {flag}": _parameter(x) for flag in flags}
    return entries


def setting_entries():
    """The variables that the source reads, the entry points, and our plugins' options."""
    folders = [
        ROOT / name for name in (*PACKAGES, "device_sdk_paddle", "device_sdk_torch", "plugins")
    ]
    paths = (
        x for folder in folders for x in folder.rglob("*") if x.suffix in (".py", ".c", ".cpp")
    )
    variables = {name for x in paths for name in re.findall(r'"(DEVICE_SDK_\w+)"', x.read_text())}
    entries = dict.fromkeys(sorted(variables), "variable")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group, points in sorted(project["entry-points"].items()):
        entries[f"group {group}"] = "entry points"
        entries |= {f"group {group} {name}": "entry point" for name in sorted(points)}
    for name in sorted(project["entry-points"]["device_sdk.plugins"]):
        keys = registry.find(name).load().option_specs
        entries |= {f"option {name} {key}": "option" for key in sorted(keys)}
    return entries


def current():
    return python_entries(exported()) | command_entries() | setting_entries()


def recorded():
    lines = (line for line in RECORD.read_text().splitlines() if line and not line.startswith("#"))
    return dict(line.split(": ", 1) for line in lines)


def _parameters(text):
    """The positional ones in order, the keyword-only ones, and whether * and ** are taken.

    Each is a name, which is None if callers cannot use it, and a default or None.
    """
    given = ast.parse(f"def f{text}: ...").body[0].args
    names = [None] * len(given.posonlyargs) + [x.arg for x in given.args]
    defaults = [None] * (len(names) - len(given.defaults)) + [*map(ast.unparse, given.defaults)]
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    keywords = [(x.arg, default and ast.unparse(default)) for x, default in pairs]
    return list(zip(names, defaults, strict=True)), keywords, bool(given.vararg), bool(given.kwarg)


def _accepts_old_calls(old, new):
    positional, keywords, star, stars = _parameters(old)
    now, keywords_now, star_now, stars_now = _parameters(new)
    if len(now) < len(positional) or star > star_now or stars > stars_now:
        return False
    added = now[len(positional) :]
    if star and added:
        return False
    rest = dict(x for x in (*added, *keywords_now) if x[0])
    return (
        all(
            name in (None, name_now) and default in (None, default_now)
            for (name, default), (name_now, default_now) in zip(positional, now, strict=False)
        )
        and all(name in rest and default in (None, rest[name]) for name, default in keywords)
        and all(
            default is not None or (name, None) in keywords
            for name, default in (*added, *keywords_now)
        )
    )


def _is_kept(old, new):
    if old.startswith("(") and new.startswith("("):
        return _accepts_old_calls(old, new)
    if old == f"abstract {new}":
        return True
    if "(" in old and not old.startswith("class"):  # subclasses have implemented it as it was
        return old == new
    before, after = set(old.split(", ")), set(new.split(", "))
    restricted = any(x.startswith("takes") for x in after) > any(
        x.startswith("takes") for x in before
    )
    return before - {"required"} <= after and "required" not in after - before and not restricted


def breaks(old, new):
    """What programs that were written against `old` could trip over in `new`."""
    found = [f"{name} was removed" for name in old if name not in new]
    for name, text in new.items():
        if name in old:
            if not _is_kept(old[name], text):
                found.append(f"{name} changed from `{old[name]}` to `{text}`")
        elif text.startswith("abstract ") and name.rpartition(".")[0] in old:
            found.append(f"{name} is new, and every subclass would have to define it")
        elif "required" in text.split(", ") and " ".join(name.split()[:2]) in old:
            found.append(f"{name} is new, and required")
    return found


def code_words(*pages):
    """The words within a page's inline code and blocks of code."""
    text = "\n".join((ROOT / "docs" / page).read_text() for page in pages)
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))))


@functools.cache
def _words_of(module):
    row = module_rows()[module]
    return code_words(*re.findall(r"\(([\w-]+\.md)", row)) | set(re.findall(r"`(\w+)`", row))


def _is_standard(name):
    """NumPy implements the Array API standard, so it has every name of that."""
    first, *members = name.split(".")[1:]
    return hasattr(np.ndarray, members[0]) if first == "Tensor" and members else hasattr(np, first)


def is_shown(name, word, names):
    """Whether the pages of an entry's module show a word: its own name, or one of its keywords.

    The Array API standard documents its own names. Entries outside Python have their own test.
    """
    owner = name.rpartition(".")[0]
    if name not in names and owner not in names:
        return True
    module = owner if name in names else owner.rpartition(".")[0]
    bases = getattr(names.get(owner), "__mro__", ())[1:]
    return (
        word.startswith("__")
        or word in _words_of(module)
        or any(hasattr(base, word) and base in filter(is_ours, names.values()) for base in bases)
        or (module == "framework_core" and _is_standard(name))
    )


def _with_keywords(text, keep):
    """A signature with only those optional keyword-only parameters that `keep` accepts."""
    given = ast.parse(f"def f{text}: ...").body[0].args
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    kept = [(x, default) for x, default in pairs if default is None or keep(x.arg)]
    if len(kept) == len(given.kwonlyargs):
        return text
    given.kwonlyargs, given.kw_defaults = [x for x, _ in kept], [x for _, x in kept]
    return f"({ast.unparse(given)})"


def promised(entries, record):
    """The entries and keywords that the docs show, or that are on record because they once did."""
    names, found = exported(), {}
    for name, text in entries.items():
        if name in record or is_shown(name, name.rpartition(".")[2], names):
            before = re.findall(r"\w+", record.get(name, ""))

            def keep(word, name=name, before=before):
                return word in before or is_shown(name, word, names)

            found[name] = _with_keywords(text, keep) if text.startswith("(") else text
    return found


def announced():
    """The names in the upgrade steps of the changelog's next release."""
    release = CHANGELOG.read_text().partition("\n## Unreleased\n")[2].partition("\n## ")[0]
    steps = release.partition("### What you may have to change")[2].partition("\n### ")[0]
    return {span.partition("(")[0] for span in re.findall(r"`([^`]+)`", steps)}


def write(entries):
    old, excused = recorded() if RECORD.exists() else {}, announced()
    # The step for a class or a command that is gone also covers its members or its flags.
    gone = tuple(name + mark for name in (excused & old.keys()) - entries.keys() for mark in ". ")
    before, after = (
        {name: x for name, x in each.items() if name not in excused and not name.startswith(gone)}
        for each in (old, entries)
    )
    if problems := breaks(before, after):
        advice = (
            "The record is unchanged. If users gain by these breaks, give each an upgrade step in "
            'CHANGELOG.md, under "What you may have to change", with its full name in backticks:'
        )
        sys.exit("\n".join([advice, *problems]))
    lines = (f"{name}: {text}\n" for name, text in promised(entries, old).items())
    RECORD.write_text(HEADING + "".join(lines))


if __name__ == "__main__":
    write(current())
