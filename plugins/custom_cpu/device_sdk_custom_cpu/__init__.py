"""The entry point of the custom_cpu plugin."""

from importlib.resources import files


def library_path() -> str:
    return str(files(__name__) / "libcustom_cpu.so")
