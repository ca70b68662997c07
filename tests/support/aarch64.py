"""The SDK, cross-compiled, in a private copy of Debian's arm64 Python under qemu."""

import shutil
import sys
import tomllib

from support import ROOT, building, run

PACKAGES = ("device_sdk", "framework_core", "plugins/custom_cpu/device_sdk_custom_cpu")


def unpack_python(root, state):
    """Unpacks the interpreter, its headers and its libraries, and returns its version."""
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Debug::NoLocking": "1",
        "Dir::Cache": state,
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
    }
    apt = ("apt-get", *(f"-o{key}={value}" for key, value in settings.items()))
    run(*apt, "update")
    wanted = ("python3", "libpython3-dev", "libstdc++6")
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *wanted)
    for package in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    return (root / "usr/bin/python3").resolve().name.removeprefix("python")


def install(folder, flags):
    """Returns a command that is that Python, with the SDK and its one native plugin."""
    root, site, build = folder / "root", folder / "site", folder / "build"
    version = unpack_python(root, folder / "apt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [x for x in project["dependencies"] if not x.startswith(("pyopencl", "cookiecutter"))]
    platforms = (f"--platform=manylinux{x}_aarch64" for x in ("_2_28", "2014"))
    target = (f"--target={site}", f"--python-version={version}", "--only-binary=:all:", *platforms)
    run(sys.executable, "-m", "pip", "install", "--no-compile", *target, *needed)

    for package in PACKAGES:
        shutil.copytree(ROOT / package, site / package.rpartition("/")[2])
    definitions = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_C_FLAGS": f"{flags} -idirafter {root}/usr/include",
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_INSTALL_PREFIX": site,
        "CMAKE_CROSSCOMPILING_EMULATOR": "env",
        "Python_EXECUTABLE": folder / "python",
        "Python_INCLUDE_DIR": root / f"usr/include/python{version}",
        "DSDK_WERROR": "ON",
    }
    # Programs start others with sys.executable, which has to be this script too.
    python = folder / "python"
    python.write_text(
        f'#!/bin/sh\nexport PYTHONHOME="{root}/usr" PYTHONPATH="{site}"\n'
        f'exec qemu-aarch64 -L "{root}" -0 "$0" "{root}/usr/bin/python3" "$@"\n'
    )
    python.chmod(0o755)
    building.build(
        "cmake", "-S", ROOT, "-B", build, *(f"-D{k}={v}" for k, v in definitions.items())
    )
    building.build("cmake", "--build", build, "--target", "install", "--parallel", "2")
    return python, site / "device_sdk_custom_cpu" / "libcustom_cpu.so"
