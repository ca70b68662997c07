"""Readies the process for pyopencl, the ICD loader that finds the runtimes, and PoCL."""

import contextlib
import ctypes
import os
import tempfile
from pathlib import Path

#: What gets a CPU runtime that works on any x86-64 processor.
INSTALL = 'run `device-sdk install-pocl`, which needs the extra `pocl`: pip install ".[pocl]"'
_NVIDIA = "libnvidia-opencl.so.1"


def prepare() -> None:
    """Call it before pyopencl is imported. A variable that the user has set is left alone."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if not _is_writable(caches / "pytools"):
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    # PoCL builds in this folder, and offers no device without it.
    if "POCL_CACHE_DIR" not in os.environ and not _is_writable(caches / "pocl" / "kcache"):
        with contextlib.suppress(OSError):  # `advice` explains that
            os.environ["POCL_CACHE_DIR"] = str(_private_folder())
    # Containers are given NVIDIA's library without its ICD file. The loader ignores a duplicate.
    if not os.environ.get("OCL_ICD_VENDORS") and _loads(_NVIDIA):
        os.environ.setdefault("OCL_ICD_FILENAMES", _NVIDIA)
    # PoCL makes its Clang's symbols global. The loader binds lazily, so a driver with another
    # Clang, such as Mesa's, would call into PoCL's and crash. ctypes binds at once.
    for library in registered_libraries():
        if "pocl" not in Path(library).name:
            _loads(library)


def registered_libraries() -> list[str]:
    """The runtimes that the loader is told of by the system and by its variables."""
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    vendors = Path(chosen or "/etc/OpenCL/vendors")
    for file in [vendors] if vendors.suffix == ".icd" else sorted(vendors.glob("*.icd")):
        with contextlib.suppress(OSError, ValueError):
            libraries.append(file.read_text().strip())
    return [library for library in libraries if library]


def advice() -> list[str]:
    """What in this process's surroundings may be hiding a device."""
    lines = []
    if _loads(_NVIDIA):
        lines.append(
            f"NVIDIA's {_NVIDIA} is here but offered no device. Check that nvidia-smi works, and "
            f"start the program with OCL_ICD_FILENAMES={_NVIDIA}"
        )
    elif _loads("libcuda.so.1"):
        lines.append(
            f"NVIDIA's driver is here without its {_NVIDIA}. Install that part of the driver, or "
            "start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        )
    if (folder := os.environ.get("POCL_CACHE_DIR")) and not _is_writable(Path(folder)):
        lines.append(f"PoCL offers no device unless it can write to POCL_CACHE_DIR, {folder}")
    return lines


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except (OSError, ValueError):
        return False
    return True


def _is_writable(folder: Path) -> bool:
    """Whether files could be made there, once the folder was. Nothing is left behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError:
        return False
    return True


def _private_folder() -> Path:
    """PoCL runs the code that it finds there, so nobody else may be able to write to it."""
    folder = Path(tempfile.gettempdir(), f"device-sdk-pocl-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if status.st_uid == os.getuid() and not status.st_mode & 0o077 and folder.is_dir():
        return folder
    return Path(tempfile.mkdtemp(prefix="device-sdk-pocl-"))
