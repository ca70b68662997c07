"""The manual's Python examples run, and the API page lists the public names."""

import importlib
import re

import pytest
from support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = ["README.md", "python-plugins.md", "runtime.md", "tensors.md", "training.md"]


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
