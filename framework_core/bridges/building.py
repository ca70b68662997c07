"""Builds a bridge's shim against the installed framework on first use, and keeps it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from device_sdk.host import PluginLoadError, UnsupportedError, bridging, files

_UNTESTED = "DEVICE_SDK_ALLOW_UNTESTED"


class MissingExtraError(UnsupportedError, ImportError):
    pass


class Framework(NamedTuple):
    name: str
    version: str
    folder: Path  # of its package


def find(package: str, distribution: str, tested: Sequence[str]) -> Framework:
    """The installed framework, which is not imported. `tested` has versions such as "2.13"."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise MissingExtraError(
            f'this needs the "{package}" extra of device-sdk: pip install ".[{package}]"'
        )
    owners = importlib.metadata.distributions(name=distribution)
    version = next((owner.version for owner in owners), "of an unknown version")
    if ".".join(version.split(".")[:2]) not in tested and os.environ.get(_UNTESTED) != "1":
        raise UnsupportedError(
            f"the bridge is tested with {distribution} {' and '.join(tested)}, and this is "
            f"{distribution} {version}. It uses interfaces that change between releases. Install a "
            f"tested one, or set {_UNTESTED}=1 to try."
        )
    return Framework(package, version, Path(spec.submodule_search_locations[0]))


def _compiler(framework: Framework) -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    looked = f"CXX names {named[0]}, which is not there" if named else "there is none on PATH"
    raise PluginLoadError(
        f"the {framework.name} bridge is compiled on first use, which needs a C++ compiler, but "
        f"{looked}. Install one (apt install g++), or set CXX."
    )


def _seal_of(library: Path) -> Path:
    """Beside the library's folder, every file of which Paddle loads."""
    return library.parents[1] / f"{library.parent.name}.sha256"


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _is_sound(library: Path) -> bool:
    """Loading a damaged library would crash the process."""
    try:
        return _seal_of(library).read_bytes() == _digest(library)
    except OSError:
        return False


def shim(framework: Framework, sources: Sequence[Path], flags: Sequence[str]) -> Path:
    """The library of `sources` (.cpp files and their headers), alone in a folder.

    `flags` follow the sources on the command line. Once it is built, no compiler is needed.
    """
    contents = [file.read_bytes() for file in (*sources, *bridging.HEADERS)]
    key = hashlib.sha256(
        repr((framework, platform.machine(), flags, contents)).encode()
    ).hexdigest()
    root = bridging.cache_dir("bridge-shims")
    library = root / f"{framework.name}-{key[:24]}" / f"libdevice_sdk_{framework.name}.so"
    if _is_sound(library):
        return library
    command = [*_compiler(framework), "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-Wall"]
    command += [f"-I{bridging.HEADERS[0].parent}", *(str(x) for x in sources if x.suffix == ".cpp")]
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with (root / f"{framework.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of processes that start together, one compiles
            if not _is_sound(library):
                _compile(framework, [*command, *flags], library)
    except OSError as error:
        raise PluginLoadError(
            f"cannot build the {framework.name} bridge in {root}: {error.strerror}. Set "
            "DEVICE_SDK_CACHE_DIR to a folder that can be written."
        ) from None
    return library


def _compile(framework: Framework, command: Sequence[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parents[1]) as folder:
        partial = Path(folder) / library.name
        done = subprocess.run(
            [*command, "-o", str(partial)],
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            raise PluginLoadError(
                f"the bridge does not compile against {framework.name} {framework.version}:\n"
                f"{shlex.join(command)}\n{done.stderr[:4000]}"
            )
        partial.replace(library)
    with files.replacing(_seal_of(library)) as file:
        file.write(_digest(library))
