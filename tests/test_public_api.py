"""What docs/api.md calls public is documented, is enough, and changes only with an upgrade step."""

import ast
import inspect
import re

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, manual, python, surface

import device_sdk
from device_sdk import cli, plugin, profiler
from framework_core import functional, nn


@pytest.fixture(scope="module")
def names():
    return surface.exported()


@pytest.fixture(scope="module")
def entries():
    return surface.current()


def test_nothing_that_is_recorded_has_broken(entries):
    assert surface.breaks(surface.recorded(), entries) == []


def test_everything_that_the_docs_show_is_recorded(entries):
    record = surface.recorded()
    unrecorded = dict(surface.promised(entries, record).items() - record.items())
    assert unrecorded == {}, "run: python tests/support/surface.py"


@pytest.mark.heavy
def test_the_record_needs_neither_torch_nor_paddle():
    source = """
import sys
sys.modules.update(torch=None, paddle=None, mpi4py=None)
from support import surface
assert surface.promised(surface.current(), surface.recorded()) == surface.recorded()
"""
    python(source, env={"PYTHONPATH": ROOT / "tests"})


def breaks_in(module):
    """What the freeze test finds in one module, as that is now."""
    prefix = module.__name__
    names = {k: x for k, x in surface.exported().items() if k.rpartition(".")[0] == prefix}
    names["device_sdk.Error"] = device_sdk.Error
    old = surface.recorded()
    now = {k: x for k, x in surface.python_entries(names).items() if not k.startswith("<")}
    own = {k for k in old if k.rpartition(".")[0] == prefix}
    return surface.breaks({k: old[k] for k in old if own & {k, k.rpartition(".")[0]}}, now)


def test_a_removed_name_is_a_break(monkeypatch):
    assert breaks_in(functional) == []
    monkeypatch.setattr(functional, "__all__", [x for x in functional.__all__ if x != "silu"])
    assert breaks_in(functional) == ["framework_core.functional.silu was removed"]


def test_a_removed_method_is_a_break(monkeypatch):
    monkeypatch.delattr(device_sdk.Stream, "record")
    assert breaks_in(device_sdk) == ["device_sdk.Stream.record was removed"]


def test_a_renamed_parameter_is_a_break(monkeypatch):
    monkeypatch.setattr(functional, "softmax", lambda x, /, *, dim=-1: x)
    assert breaks_in(functional) == [
        "framework_core.functional.softmax changed from `(x, /, *, axis=-1)` to `(x, /, *, dim=-1)`"
    ]


def test_a_changed_default_is_a_break(monkeypatch):
    monkeypatch.setitem(profiler.profile.__kwdefaults__, "capacity", 10)
    (problem,) = breaks_in(profiler)
    assert problem.endswith("`(*devices, capacity=1000000)` to `(*devices, capacity=10)`")


def test_a_method_that_vendors_would_have_to_add_is_a_break(monkeypatch):
    def reset(self): ...

    monkeypatch.setattr(plugin.Device, "reset", reset, raising=False)
    assert breaks_in(plugin) == []
    reset.__isabstractmethod__ = True
    (problem,) = breaks_in(plugin)
    assert problem.startswith("device_sdk.plugin.Device.reset is new")


def test_a_removed_flag_and_a_new_required_one_are_breaks(monkeypatch):
    command = cli.main.get_command(click.Context(cli.main), "list")
    old = {k: x for k, x in surface.recorded().items() if k.startswith("device-sdk")}
    monkeypatch.setattr(command, "params", [click.Option(["--format"], required=True)])
    assert surface.breaks(old, surface.command_entries()) == [
        "device-sdk list --json was removed",
        "device-sdk list --timeout was removed",
        "device-sdk list --format is new, and required",
    ]


@pytest.fixture
def changelog(monkeypatch, tmp_path):
    """An empty changelog, beside an empty record."""
    monkeypatch.setattr(surface, "RECORD", tmp_path / "record.txt")
    monkeypatch.setattr(surface, "CHANGELOG", tmp_path / "CHANGELOG.md")
    surface.CHANGELOG.touch()
    return surface.CHANGELOG


STEPS = "# Changelog\n\n## Unreleased\n\n### What you may have to change\n\n"


@pytest.mark.parametrize(
    "text",
    [
        "",
        STEPS + "`m.fit` and `m` are gone.",
        STEPS + "### Added\n\n`m.f`",
        STEPS + "## 1.0.0\n\n### What you may have to change\n\n`m.f`",
    ],
    ids=["empty", "other names", "no upgrade step", "an earlier release"],
)
def test_a_break_needs_an_upgrade_step_and_an_addition_does_not(changelog, text):
    changelog.write_text(text)
    surface.write({"m.f": "(x)"})
    with pytest.raises(SystemExit, match=r"m\.f was removed"):
        surface.write({"m.g": "(x)"})
    assert surface.recorded() == {"m.f": "(x)"}
    surface.write({"m.f": "(x, y=1)", "m.g": "(x)"})
    assert surface.recorded() == {"m.f": "(x, y=1)", "m.g": "(x)"}


def test_an_upgrade_step_lets_just_its_own_break_be_recorded(changelog):
    surface.write({"m.f": "(x)", "m.C": "class", "m.C.run": "()"})
    changelog.write_text(STEPS + "Call `m.f(y)` instead of `m.C`.")
    with pytest.raises(SystemExit, match=r":\nm\.C\.run was removed$"):
        surface.write({"m.f": "(y)", "m.C": "class"})
    surface.write({"m.f": "(y)"})
    assert surface.recorded() == {"m.f": "(y)"}


def test_what_the_docs_do_not_show_is_not_frozen(changelog):
    shown, hidden = "framework_core.functional.conv2d", "framework_core.optim.SGD.unheard_of"
    surface.write({shown: "(x, /, *, stride=1, unheard_of=0)", hidden: "()"})
    assert surface.recorded() == {shown: "(x, /, *, stride=1)"}
    surface.write({shown: "(x, /, *, stride=1)"})


def test_dropping_a_name_from_the_docs_does_not_end_its_promise():
    record = {"framework_core.optim.SGD.unheard_of": "(*, nor_this=0)"}
    assert surface.promised(record, record) == record


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("(a, /)", "(b, /, *, c=1)", False),
        ("(a, *, b)", "(a, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a=1, b=2)", "(b=2, a=1)", True),
        ("(*a)", "(b=1, *a)", True),
        ("(a, **b)", "(a)", True),
        ("(a)", "attribute", True),
        ("abstract (a)", "(a)", False),
        ("abstract (a)", "abstract (a, b=1)", True),
        ("(a)", "abstract (a)", True),
        ("class, Error", "class, Error, ValueError", False),
        ("class, Error, ValueError", "class, Error", True),
        ("class, tuple, of (a b)", "class, tuple, of (a b c)", True),
        ("= 1", "= 2", True),
        ("attribute, writable", "attribute", True),
        ("value, required", "value, default 1", False),
        ("value", "value, required", True),
        ("value, takes a", "value, takes a, takes b", False),
        ("value, takes a, takes b", "value, takes a", True),
        ("value", "value, takes a", True),
        ("value, default 1", "value, default 2", True),
        ("switch", "value", True),
    ],
)
def test_which_changes_are_breaks(old, new, is_break):
    assert bool(surface.breaks({"name": old}, {"name": new})) == is_break


@st.composite
def signatures(draw):
    names = draw(st.lists(st.sampled_from("abc"), unique=True))
    P = inspect.Parameter
    kind = st.sampled_from([P.POSITIONAL_ONLY, P.POSITIONAL_OR_KEYWORD, P.KEYWORD_ONLY])
    kinds = sorted(draw(kind) for _ in names)
    required = draw(st.integers(0, len(names)))
    defaults = [P.empty] * required + [0] * (len(names) - required)
    return inspect.Signature(map(lambda n, k, d: P(n, k, default=d), names, kinds, defaults))


def calls_of(signature):
    """The count of positional arguments and the keywords of each call that Python binds."""
    found = set()
    for count in range(4):
        for keywords in ("", "a", "b", "c", "ab", "ac", "bc", "abc"):
            try:
                signature.bind(*range(count), **dict.fromkeys(keywords))
            except TypeError:
                continue
            found.add((count, keywords))
    return found


@settings(max_examples=50, derandomize=True)
@given(signatures(), signatures())
def test_a_signature_that_refuses_an_old_call_is_a_break(old, new):
    assert surface.breaks({"f": str(old)}, {"f": str(old)}) == []
    if calls_of(old) - calls_of(new):
        assert surface.breaks({"f": str(old)}, {"f": str(new)})


def test_signatures_name_only_public_classes(names):
    """The others are protocols, and the results that the Array API standard leaves unnamed."""
    others = {x.__name__ for x in surface.unnamed(names) if not getattr(x, "_is_protocol", False)}
    assert others == {
        *("FloatInfo", "IntegerInfo", "NamespaceInfo", "UniqueAll", "UniqueCounts", "UniqueInverse")
    }


def test_every_error_derives_from_the_one_base(names):
    errors = [x for x in names.values() if inspect.isclass(x) and issubclass(x, BaseException)]
    assert [x for x in errors if not issubclass(x, device_sdk.Error | Warning)] == []


def test_a_stateless_module_shows_its_settings():
    assert str(inspect.signature(nn.Softmax).parameters["axis"].default) == "-1"
    assert nn.Softmax(axis=0).axis == 0


def test_every_name_is_on_its_modules_pages(names, entries):
    missing = [x for x in entries if not surface.is_shown(x, x.rpartition(".")[2], names)]
    assert not missing, " ".join(missing)


def test_every_flag_and_setting_is_in_the_manual(entries):
    page = (ROOT / "docs" / "api.md").read_text()
    listed = {"device-sdk --version"} if "`device-sdk --version`" in page else set()
    for command, row in re.findall(r"^\| `(device-sdk [\w-]+)(.*)", page, re.MULTILINE):
        listed |= {f"{command} {flag}" for flag in re.findall(r"`(--[\w-]+)", row)}
    assert listed == {name for name in entries if " --" in name}
    variables = set(re.findall(r"^\| `(DEVICE_SDK_\w+)`", page, re.MULTILINE))
    assert variables == {name for name, text in entries.items() if text == "variable"}
    groups = [name.split()[1] for name, text in entries.items() if text == "entry points"]
    assert [group for group in groups if f"- In `{group}`," not in page] == []
    words = surface.code_words("custom-cpu.md", "opencl.md", "collectives.md")
    assert [
        k for k, text in entries.items() if text == "option" and k.split()[2] not in words
    ] == []


def private_uses(source, names):
    """The private names of our packages that the source uses, and members with an underscore."""
    modules = surface.module_rows()
    packages = {m.rsplit(".", n)[0] for m in modules for n in range(3)}
    tree, bound, used = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            used |= {x.name for x in node.names}
            for x in node.names:
                module = x.name if x.asname else x.name.partition(".")[0]
                bound[x.asname or module] = module
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported = {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
            used |= set(imported.values())
            bound |= imported
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for node in attributes:
        first, _, rest = ast.unparse(node).partition(".")
        full = f"{bound.get(first)}.{rest}"
        if full.rpartition(".")[0] in packages:
            used.add(full)
    ours = {name for name in used if name.partition(".")[0] in surface.PACKAGES}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= {x.attr for x in attributes if getattr(x.value, "id", None) == "self"}
    hidden = {x.attr for x in attributes if re.match(r"_[a-z]", x.attr)} - own - {"_replace"}
    return sorted(ours - packages - names.keys() | hidden)


def test_private_uses_are_found(names):
    source = """
import framework_core as fc, device_sdk.abi
from framework_core import nn
from device_sdk.ops import CATALOGUE
fc.get_device(); fc.graph.freeze(nn.Linear(1, 1).weight._layout); nn.module
"""
    assert private_uses(source, names) == [
        "_layout",
        "device_sdk.abi",
        "device_sdk.ops.CATALOGUE",
        "framework_core.get_device",
        "framework_core.nn.module",
    ]


def test_the_manual_the_examples_and_the_template_use_only_public_names(names):
    sources = {page: manual.program(page) for page in manual.PAGES}
    for pattern in ("examples/*.py", "templates/**/*.py", "templates/**/*.py.jinja"):
        for path in ROOT.glob(pattern):
            text = re.sub(r"(?s)\{%.*?%\}|\{#.*?#\}", "", path.read_text())
            sources[str(path)] = re.sub(r"\{\{.*?\}\}", "acme", text)
    of_users = {k: x for k, x in sources.items() if "device_sdk.host" not in x}  # see tests/host
    found = {where: private_uses(source, names) for where, source in of_users.items()}
    assert {where: uses for where, uses in found.items() if uses} == {}


def test_the_python_reference_plugin_imports_only_public_names(names):
    for path in ROOT.glob("plugins/**/*.py"):
        lines = re.findall(
            r"^(?:from|import) device_sdk\b[^(\n]*(?:\([^)]*\))?", path.read_text(), re.M
        )
        assert private_uses("\n".join(lines), names) == [], path
