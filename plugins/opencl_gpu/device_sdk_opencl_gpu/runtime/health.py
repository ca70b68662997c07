"""Tries a runtime once before this process depends on it."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

from device_sdk import PluginLoadError
from device_sdk_opencl_gpu.runtime.cache import Cache
from device_sdk_opencl_gpu.runtime.discovery import Found

_PATIENCE = 120  # seconds


def require_working(found: Found, cache: Cache) -> None:
    """Only success is remembered, so that a repair takes effect at once."""
    # PoCL calls the system's linker, and aborts without one.
    linker = str(shutil.which("ld"))
    if cache.read("trials", linker) is not None:
        return
    if problem := _trial(found):
        raise PluginLoadError(
            f"the OpenCL runtime of {found.name} cannot run a test kernel: {problem}\n"
            "PoCL needs a C toolchain: apt install gcc. For another runtime, reinstall its driver."
        )
    cache.write("trials", linker, b"")


def _trial(found: Found) -> str | None:
    script = Path(__file__).with_name("trial.py")
    try:
        process = subprocess.run(
            [sys.executable, "-P", script, *map(str, found.place)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_PATIENCE} s"
    except OSError as error:
        return f"its process did not start: {error}"
    if process.returncode == 0:
        return None
    lines = process.stderr.strip().splitlines()[-8:]
    if process.returncode < 0:
        lines.insert(0, f"its process was killed ({signal.strsignal(-process.returncode)})")
    return "\n".join(lines) or f"its process ended with status {process.returncode}"
