"""The manual's links lead somewhere, and its reference pages agree with what they describe."""

import importlib
import re

import pytest
from support import ROOT, device_sdk
from support.manual import PAGES

from device_sdk.abi import HEADER, ffi
from device_sdk.ops import CATALOGUE

ABI_NAME = r"\b(?:dsdk|DSDK)_\w+"


def anchors(path):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(PAGES["README.md"]).split("## Manual")[1])
    assert sorted(["README.md", *listed]) == sorted(PAGES)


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


@pytest.mark.parametrize(
    "page", ["abi.md", "collectives.md", "paddle-custom-device.md", "writing-a-plugin.md"]
)
def test_a_page_names_only_what_the_header_has(page):
    text = page_text(page)
    assert set(re.findall(ABI_NAME, text)) <= set(re.findall(ABI_NAME, HEADER.read_text()))
    for struct, field in re.findall(r"\b(dsdk_\w+)\.(\w+)", text):
        assert field in dict(ffi.typeof(struct).fields), f"{struct}.{field}"
