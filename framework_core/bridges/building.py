"""Builds a bridge's shim against the installed framework on first use, and keeps it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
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


def release(version: str) -> tuple[int, ...]:
    """(2, 13) for "2.13.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def find(
    package: str, distribution: str, tested: Sequence[str], *, tries_newer: bool = False
) -> Framework:
    """The installed framework, which is not imported. `tested` has versions such as "2.13".

    Any other is refused, except that with `tries_newer` a later one only gives a warning.
    """
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise MissingExtraError(
            f'this needs the "{package}" extra of device-sdk: pip install ".[{package}]"'
        )
    owners = importlib.metadata.distributions(name=distribution)
    version = next((owner.version for owner in owners), "of an unknown version")
    if release(version) not in map(release, tested) and os.environ.get(_UNTESTED) != "1":
        span = f"{tested[0]} to {tested[-1]}" if tested[1:] else tested[0]
        problem = (
            f"the bridge is tested with {distribution} {span}, and this is {distribution} "
            f"{version}. It uses interfaces that change between releases."
        )
        if not (tries_newer and release(version) > release(tested[-1])):
            raise UnsupportedError(f"{problem} Install a tested one, or set {_UNTESTED}=1 to try.")
        warnings.warn(f"{problem} Set {_UNTESTED}=1 to hide this warning.", stacklevel=2)
    return Framework(package, version, Path(spec.submodule_search_locations[0]))


def _compiler(framework: Framework, needs: Mapping[Path, str]) -> list[str]:
    for file, advice in needs.items():
        if not file.exists():
            raise PluginLoadError(
                f"the {framework.name} bridge is compiled on first use, which needs {file.name} "
                f"in {file.parent}. {advice}"
            )
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    looked = f"CXX names {named[0]}, which is not there" if named else "there is none on PATH"
    raise PluginLoadError(
        f"the {framework.name} bridge is compiled on first use, which needs a C++ compiler, but "
        f"{looked}. Install one (apt install g++) or set CXX, or run `device-sdk build-bridge` "
        "where this environment is made."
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


def _installed() -> Path:
    """In the Python environment, so that every user finds it, and a copy of that has it too."""
    return Path(sys.prefix, "lib", "device-sdk", "bridge-shims")


def _say(text: str) -> None:
    print(f"device-sdk: {text}", file=sys.stderr, flush=True)


def shim(
    framework: Framework,
    sources: Sequence[Path],
    flags: Sequence[str],
    needs: Mapping[Path, str] | None = None,
) -> Path:
    """The library of `sources` (.cpp files and their headers), alone in a folder.

    `flags` follow the inputs on each command line. `needs` has other files that a build reads, with
    advice for a user who lacks one. Once it is built, neither they nor a compiler are needed.
    """
    contents = [file.read_bytes() for file in (*sources, *bridging.HEADERS)]
    key = hashlib.sha256(
        repr((framework, platform.machine(), flags, contents)).encode()
    ).hexdigest()
    root = bridging.cache_dir("bridge-shims")
    name = Path(f"{framework.name}-{key[:24]}", f"libdevice_sdk_{framework.name}.so")
    for library in (_installed() / name, root / name):
        if _is_sound(library):
            return library
    command = [*_compiler(framework, needs or {}), "-fPIC", "-O2", "-fvisibility=hidden"]
    command += ["-pipe", f"-I{bridging.HEADERS[0].parent}"]
    # GCC would spend a fifth of its time on warnings that nobody reads, and on collecting garbage.
    command += ["-w", "--param=ggc-min-heapsize=1048576"]
    _say(
        f"compiling the bridge for {framework.name} {framework.version}. This happens once; "
        "`device-sdk build-bridge` does it ahead of time."
    )
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.parent.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of processes that start together, one compiles
            if not _is_sound(library):
                units = [x for x in sources if x.suffix == ".cpp"]
                _compile(framework, command, units, flags, library)
    except OSError as error:
        raise PluginLoadError(
            f"cannot build the {framework.name} bridge in {root}: {error.strerror}. Set "
            "DEVICE_SDK_CACHE_DIR to a folder that can be written."
        ) from None
    return library


def install(library: Path) -> Path:
    """Copies a result of `shim` into the Python environment, where later calls look first."""
    target = _installed() / library.parent.name / library.name
    target.parent.mkdir(parents=True, exist_ok=True)
    for source, copy in ((library, target), (_seal_of(library), _seal_of(target))):
        with files.replacing(copy) as file:
            file.write(source.read_bytes())
    return target


def _compile(
    framework: Framework,
    command: Sequence[str],
    units: Sequence[Path],
    flags: Sequence[str],
    library: Path,
) -> None:
    """The units are compiled side by side, and then linked."""
    began = time.monotonic()

    def run(*inputs: object, output: Path) -> None:
        whole = [*command, *map(str, inputs), *flags, "-o", str(output)]
        done = subprocess.run(whole, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise PluginLoadError(
                f"the bridge does not compile against {framework.name} {framework.version}:\n"
                f"{shlex.join(whole)}\n{done.stderr[:4000]}"
            )

    def report(step: int, what: str) -> None:
        _say(f"[{step}/{len(units) + 1}] {what} ({time.monotonic() - began:.1f} s)")

    with tempfile.TemporaryDirectory(dir=library.parents[1]) as folder:
        objects = {unit: Path(folder, f"{unit.stem}.o") for unit in units}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            jobs = {pool.submit(run, "-c", unit, output=objects[unit]): unit for unit in units}
            for step, job in enumerate(as_completed(jobs), 1):
                job.result()
                report(step, f"compiled {jobs[job].name}")
        run("-shared", *objects.values(), output=(partial := Path(folder, library.name)))
        partial.replace(library)
    with files.replacing(_seal_of(library)) as file:
        file.write(_digest(library))
    report(len(units) + 1, "linked")
