"""Removes the bytecode that pip compiles from an installed template."""

import shutil
from pathlib import Path

for cache in list(Path().rglob("__pycache__")):
    shutil.rmtree(cache)
