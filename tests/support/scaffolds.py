"""Projects from the template."""

import os
import re
import sys
import sysconfig
from pathlib import Path

from support import building, device_sdk, run
from support.environments import Environment


def compile_project(project):
    """Builds a C project with plain CMake, and returns its library."""
    flags = f"-DCMAKE_C_FLAGS=-Werror {os.environ.get('CFLAGS', '')}"
    building.build("cmake", "-S", ".", "-B", "build", flags, cwd=project)
    building.build("cmake", "--build", "build", cwd=project)
    return project / "build" / f"lib{project.name}.so"


def build(folder, name, kind):
    """The library of a new C project, which is `folder / name`."""
    device_sdk("new", name, "--kind", kind, "--output-dir", folder)
    return compile_project(folder / name)


def with_torch_entry(pyproject):
    """Its text, after the vendor has followed the comment in it."""
    return re.sub(r"^# (\[.*\n)# ", r"\1", pyproject, flags=re.MULTILINE)


class VendorEnvironment(Environment):
    """Has the SDK of the checkout. What is installed into it stays out of the tests' own."""

    def __init__(self, folder):
        super().__init__(folder)
        borrowed = sysconfig.get_path("purelib")
        (self.site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})")
        for command in ("pip", "pytest", "device-sdk"):
            script = f'#!/bin/sh\nexec "{self.python}" -P -m {command.replace("-", "_")} "$@"\n'
            (self.bin / command).write_text(script)
            (self.bin / command).chmod(0o755)
        path = os.pathsep.join(
            map(str, (self.bin, Path(sys.executable).parent, *os.get_exec_path()))
        )
        self.variables = {"PATH": path, "DEVICE_SDK_CACHE_DIR": folder / "cache"}

    def run(self, *command, **keywords):
        return run(*command, env=self.variables, **keywords)
