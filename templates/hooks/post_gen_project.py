"""Assembles the project from the parts of its kind and language, and drops the other parts."""

import shutil
from pathlib import Path

PARTS = {
    ("c", "npu"): ["c", "eager", "npu"],
    ("c", "mlu"): ["c", "eager", "mlu"],
    ("c", "ipu"): ["c", "ipu"],
    ("python", "npu"): ["python", "python_eager"],
    ("python", "mlu"): ["python", "python_eager"],
    ("python", "ipu"): ["python", "python_ipu"],
}["{{ cookiecutter.language }}", "{{ cookiecutter.kind }}"]
COMPILER = "{{ cookiecutter.compiler }}"
if COMPILER == "onnx":
    PARTS = ["python_onnx"]

for part in PARTS:
    shutil.copytree(Path("parts", part), Path(), dirs_exist_ok=True)
shutil.rmtree("parts")
if "c" not in PARTS:
    shutil.rmtree("include")
# The suffix keeps linters and formatters away from files that are not yet rendered.
for rendered in list(Path().rglob("*.jinja")):
    rendered.rename(rendered.with_suffix(""))
# pip compiles the Python files of an installed template.
for cache in list(Path().rglob("__pycache__")):
    shutil.rmtree(cache)
