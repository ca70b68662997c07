"""The entry point of the {{cookiecutter.name}} plugin. It imports nothing from the SDK."""

from importlib.resources import files


def library_path() -> str:
    return str(files(__name__) / "lib{{cookiecutter.name}}.so")
