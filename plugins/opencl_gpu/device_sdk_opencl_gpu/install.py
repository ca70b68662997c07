"""`device-sdk install-pocl`: an OpenCL runtime for the CPU, in this Python environment alone."""

import asyncio
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from device_sdk import PluginLoadError, UnsupportedError
from device_sdk_opencl_gpu.runtime import environment, health

_CHANNEL, _VERSION = "conda-forge", "7.1"
_PROBE = "import ctypes, sys; ctypes.CDLL('libstdc++.so.6'); ctypes.CDLL(sys.argv[1])"
_VERIFY = "import sys; from device_sdk_opencl_gpu import install; install.verify(sys.argv[1])"


@click.command("install-pocl")
def install_pocl() -> None:
    """Install PoCL 7.1, an OpenCL runtime for the CPU, into this Python environment.

    It comes from conda-forge, takes about 500 MB, and needs neither conda nor root. It takes the
    place of the older PoCL that pip installs with the extra `pocl`. If the system has a PoCL, that
    one is only tried.
    """
    # Two PoCLs in one process would call each other's functions.
    if any("pocl" in Path(name).name for name in environment.registered_libraries()):
        if (verdict := _python(_VERIFY, "")).returncode:
            raise PluginLoadError(
                "the system's PoCL does not work, and excludes any other. Uninstall it, or set "
                "OCL_ICD_VENDORS to a folder without its ICD file, and run this again.\n"
                + verdict.stderr
            )
        click.echo(f"The system's PoCL has built and run a test kernel on {verdict.stdout.strip()}")
        return

    site = _site_packages()
    prefix, preload = site / "device-sdk-pocl", site / "device-sdk-pocl.pth"
    # The loader in pyopencl's wheel reads this folder as well as the system's.
    icd = site / "pyopencl" / ".libs" / "pocl.icd"
    library = prefix / "lib" / "libpocl.so"
    if not icd.parent.is_dir():
        raise UnsupportedError(
            "this pyopencl is not its wheel, and only finds the runtimes of the system or of "
            "conda. Install PoCL there, or run: pip install --force-reinstall pyopencl"
        )
    if not (prefix / "complete").exists():
        click.echo(f"Installing PoCL {_VERSION} from {_CHANNEL} into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)
        _download(prefix)
        (prefix / "complete").touch()

    previous = icd.read_text() if icd.exists() else None
    try:
        if "GLIBCXX" in _python(_PROBE, library).stderr:
            # A process has one C++ library, the first that it loads, and the system's is too old.
            newer = repr(str(prefix / "lib" / "libstdc++.so.6"))
            _replace(
                preload,
                f"import ctypes, os; os.path.exists({newer}) and ctypes.CDLL({newer})\n",
            )
        _replace(icd, f"{library}\n")
        if (verdict := _python(_VERIFY, _VERSION)).returncode:
            reason = _python(_PROBE, library).stderr or verdict.stderr
            raise PluginLoadError(f"PoCL does not work here, and is not registered: {reason}")
    except BaseException:
        _replace(preload, None)
        _replace(icd, previous)
        raise
    click.echo(f"PoCL has built and run a test kernel on {verdict.stdout.strip()}")


def verify(version: str) -> None:
    """Prints the name of that PoCL's device, or exits with the reason why it has none."""
    environment.prepare()
    from device_sdk_opencl_gpu.runtime import discovery

    for found in discovery.working_devices()[0]:
        if f"PoCL {version}" in found.device.platform.version:
            if problem := health.problem_of(found):
                sys.exit(problem)
            return print(found.name)
    sys.exit("It offers no device. To see why, run: POCL_DEBUG=all device-sdk list")


def _site_packages() -> Path:
    spec = importlib.util.find_spec("pyopencl")
    if spec is None or spec.origin is None or importlib.util.find_spec("rattler") is None:
        raise UnsupportedError(
            'this needs the extra `pocl`. In a clone, run: pip install ".[pocl]"'
        )
    return Path(spec.origin).parents[1]


def _download(prefix: Path) -> None:
    import rattler

    async def install(cache: Path) -> None:
        records = await rattler.solve(
            [_CHANNEL],
            [f"pocl-cpu {_VERSION}.*"],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache / "packages", execute_link_scripts=False, show_progress=False
        )

    prefix.mkdir()
    with tempfile.TemporaryDirectory(dir=prefix) as cache:
        try:
            asyncio.run(install(Path(cache)))
        except Exception as error:  # rattler's errors share no class
            raise PluginLoadError(
                f"PoCL could not be fetched from {_CHANNEL}: {error}\nYour system may have it as a "
                "package, such as Debian's pocl-opencl-icd."
            ) from None


def _python(code: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)


def _replace(file: Path, text: str | None) -> None:
    """Unlinks first: installers hard-link a package's files to their cache."""
    file.unlink(missing_ok=True)
    if text is not None:
        file.write_text(text)
