"""Projects from the template."""

import os

from support import building, device_sdk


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
