"""The layer is documented, and framework_core does not reach round it through attributes."""

import ast
import importlib
import inspect
import pkgutil
import re

from support import ROOT, manual

from device_sdk import host

DOCUMENTED = set(re.findall(r"\w+", " ".join(manual.spans("host.md"))))


def trees(package):
    return [
        ast.parse(path.read_text())
        for path in (ROOT / package).rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    ]


def private_members(package):
    """The names with one underscore that the package's classes define or assign."""
    found = set()
    for kind in (
        x for tree in trees(package) for x in ast.walk(tree) if isinstance(x, ast.ClassDef)
    ):
        for statement in kind.body:
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            found |= {getattr(x, "name", getattr(x, "id", "")) for x in targets}
        attributes = (x for x in ast.walk(kind) if isinstance(x, ast.Attribute))
        found |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    return {name for name in found if re.match("_[a-z]", name)}


def exports(module):
    """A module that only passes names on lists them once, in its imports."""
    public = [name for name, x in vars(module).items() if not inspect.ismodule(x)]
    return getattr(module, "__all__", [name for name in public if not name.startswith("_")])


def test_every_name_of_the_layer_is_on_its_page():
    names = [f"{host.__name__}.{each.name}" for each in pkgutil.iter_modules(host.__path__)]
    modules = [host, *map(importlib.import_module, names)]
    assert {name for module in modules for name in exports(module)} - DOCUMENTED == set()


def test_the_framework_uses_only_documented_members_of_the_sdks_objects():
    nodes = (node for tree in trees("framework_core") for node in ast.walk(tree))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    theirs = private_members("device_sdk") - private_members("framework_core")
    assert {"_plugin", "_layout"} <= theirs
    assert used & theirs - DOCUMENTED == set()
