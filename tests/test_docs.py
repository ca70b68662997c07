"""The manual's Python examples run, and its reference pages agree with what they describe."""

import importlib
import re

import pytest
from support import ROOT, device_sdk, python

from device_sdk.abi import HEADER, ffi
from device_sdk.ops import CATALOGUE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = [
    "README.md",
    "python-plugins.md",
    "profiling.md",
    "runtime.md",
    "tensors.md",
    "training.md",
    "graphs.md",
    "porting.md",
]
ABI_NAME = r"\b(?:dsdk|DSDK)_\w+"


@pytest.mark.parametrize("page", [page for page in PAGES if page.name in RUN], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    python("\n".join(blocks), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!http|#)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_modules_whose_public_names_exist():
    modules = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    modules = [name for name in modules if name.startswith(("device_sdk", "framework_core"))]
    assert len(modules) >= 5
    for module in map(importlib.import_module, modules):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def page_text(name):
    return (ROOT / "docs" / name).read_text()


def test_the_op_reference_is_current():
    page = page_text("ops.md")
    assert page == device_sdk("ops", "--markdown").stdout, "run: device-sdk ops --markdown"
    assert sorted(re.findall(r"^### (.+)", page, re.MULTILINE)) == sorted(CATALOGUE)


def test_the_abi_reference_has_every_name_of_the_header():
    declared = set(re.findall(ABI_NAME, HEADER.read_text())) - {"DSDK_DEVICE_SDK_H"}
    assert set(re.findall(ABI_NAME, page_text("abi.md"))) == declared


def test_the_abi_reference_has_every_function_of_each_struct():
    page = page_text("abi.md")
    for struct in ffi.list_types()[1]:
        fields = ffi.typeof(f"struct {struct}").fields or ()
        functions = [name for name, field in fields if field.type.kind == "function"]
        section = page.partition(f"\n## {struct}\n")[2].partition("\n## ")[0]
        slots = re.findall(r"^\| `([a-z_]+)` \|", section, re.MULTILINE)
        if section:
            assert slots == functions, struct
        else:
            assert [name for name in functions if f"`{struct}.{name}`" not in page] == []


@pytest.mark.parametrize("page", ["abi.md", "paddle-custom-device.md", "writing-a-plugin.md"])
def test_a_page_names_only_what_the_header_has(page):
    text = page_text(page)
    assert set(re.findall(ABI_NAME, text)) <= set(re.findall(ABI_NAME, HEADER.read_text()))
    for struct, field in re.findall(r"\b(dsdk_\w+)\.(\w+)", text):
        assert field in dict(ffi.typeof(struct).fields), f"{struct}.{field}"
