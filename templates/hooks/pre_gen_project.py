"""Refuses answers that no project can be made from."""

import re
import sys

# The answers arrive in hexadecimal, so that they stay text.
NAME = bytes.fromhex("{{ cookiecutter.name.encode().hex() }}").decode()
VENDOR = bytes.fromhex("{{ cookiecutter.vendor.encode().hex() }}").decode()
LICENSE = bytes.fromhex("{{ cookiecutter.license.encode().hex() }}").decode()
ROUTE = "{{ cookiecutter.kind }} {{ cookiecutter.language }} {{ cookiecutter.compiler }}"

if ROUTE.endswith("onnx") and ROUTE != "ipu python onnx":
    sys.exit("A compiler that takes ONNX needs the kind ipu and the language python.")
if not re.fullmatch(r"[a-z]([a-z0-9_]{0,61}[a-z0-9])?", NAME):
    sys.exit(
        f"{NAME!r} cannot name a plugin. Use at most 63 lower-case letters, digits and "
        "underscores; start with a letter, and end with a letter or a digit."
    )
for what, text in (("vendor", VENDOR), ("license", LICENSE)):
    if not (text.strip() and text.isprintable() and len(text) <= 200):
        sys.exit(f"The {what} must be one line of 1 to 200 printable characters.")
