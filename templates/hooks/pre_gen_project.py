"""Refuses a name that cannot be a plugin's."""

import re
import sys

NAME = bytes.fromhex("{{ cookiecutter.name.encode().hex() }}").decode()  # so that it stays text

if not re.fullmatch(r"[a-z]([a-z0-9_]{0,61}[a-z0-9])?", NAME):
    sys.exit(
        f"{NAME!r} cannot name a plugin. Use at most 63 lower-case letters, digits and "
        "underscores; start with a letter, and end with a letter or a digit."
    )
