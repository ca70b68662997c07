"""Reads the README and the pages of docs/."""

import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from support import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


class Block(NamedTuple):
    #: "text" if it has no label.
    language: str
    text: str
    #: The paragraph before it.
    lead: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text())


def blocks(page):
    """Every block of code, fenced or indented, at any depth."""
    found, lead = [], ""
    for token in _tokens(page):
        if token.type == "inline":
            lead = token.content
        elif token.type in ("fence", "code_block"):
            found.append(Block(token.info.strip() or "text", token.content, lead))
    return found


def spans(page):
    """The code within sentences and tables."""
    parts = (part for token in _tokens(page) for part in token.children or ())
    return [part.content for part in parts if part.type == "code_inline"]


def program(page):
    """The Python blocks, each of which continues the one before."""
    return "\n".join(block.text for block in blocks(page) if block.language == "python")


def commands(page):
    """The lines of the shell blocks."""
    script = "".join(block.text for block in blocks(page) if block.language == "sh")
    return [line for line in script.replace("\\\n", "").splitlines() if words(line)]


def words(command):
    return shlex.split(command, comments=True)


def extras(command):
    """Those with which a command installs the SDK itself."""
    found = re.fullmatch(r"pip install \.\[(.+)\]", " ".join(words(command)))
    return found[1].split(",") if found else []
