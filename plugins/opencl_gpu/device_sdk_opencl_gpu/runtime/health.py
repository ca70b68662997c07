"""Tries a runtime before this process depends on it."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from device_sdk import PluginLoadError
from device_sdk_opencl_gpu.runtime import environment, limits
from device_sdk_opencl_gpu.runtime.cache import Cache

if TYPE_CHECKING:  # it imports pyopencl, which may not be loaded before the checks here
    from device_sdk_opencl_gpu.runtime.discovery import Found

_TIMEOUT = 120  # seconds
_LONGEST_LOG = 3000  # characters; the host's messages hold 4,096
#: What a log says, and what that means. Any other log has to speak for itself.
_CAUSES = {
    r"unknown target CPU": (
        f"Its compiler is too old to know this processor. For a newer one, {environment.INSTALL}"
    ),
    r"No space left on device|Disk quota exceeded|Read-only file system": (
        "It cannot write its files. PoCL's go to the folder that POCL_CACHE_DIR names."
    ),
    r"(?i)final linking|linker command|\bld\b.*(exist|found)|cannot find (-l|crt)": (
        "It could not link the kernel with the system's `ld` and C library. On Debian they come "
        "with: apt install gcc libc6-dev"
    ),
}


def require_room_to_load() -> None:
    """Under a memory limit, the runtimes first start in a process with less room than this one."""
    if in_force := limits.in_force():
        limits.require_room()
        rooms = (f"{limit.resource}={limit.room - limits.RESERVE}" for limit in in_force)
        if problem := _probe("load", *rooms):
            raise PluginLoadError(f"no OpenCL runtime started: {_explained(problem)}")


def require_working(found: "Found", cache: Cache) -> None:
    """Only success is remembered, so that a repair takes effect at once."""
    limits.require_room()
    # PoCL calls the system's linker, and aborts without one.
    linker = str(shutil.which("ld"))
    if cache.read("probes", linker) is None:
        if problem := problem_of(found):
            raise PluginLoadError(problem)
        cache.write("probes", linker, b"")


def problem_of(found: "Found") -> str | None:
    if problem := _probe("kernel", *map(str, found.place)):
        runtime = f"the OpenCL runtime of {found.name}, version {found.device.driver_version}"
        return f"{runtime}, cannot run a test kernel: {_explained(problem)}"
    return None


def _explained(log: str) -> str:
    causes = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, log)][:1]
    tight = [f"{limit}, which may be too little for it." for limit in limits.in_force()]
    if len(log) > _LONGEST_LOG:
        log = f"{log[: _LONGEST_LOG // 2]}\n...\n{log[-_LONGEST_LOG // 2 :]}"
    return "\n".join([*(causes or tight), f"Its log follows.\n{log}"])


def _probe(*arguments: str) -> str | None:
    try:
        process = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return f"It had not finished after {_TIMEOUT} s."
    except OSError as error:
        return f"Its process did not start: {error}"
    if (status := process.returncode) == 0:
        return None
    ending = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    log = re.sub(r"\n\s*\n", "\n", process.stdout).strip()
    return f"{log}\nIts process {ending}.".strip()
