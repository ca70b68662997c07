"""`device-sdk build-bridge`."""

import importlib.util

import click

_FRAMEWORKS = ("torch", "paddle")


@click.command("build-bridge")
@click.argument("frameworks", nargs=-1, type=click.Choice(_FRAMEWORKS))
@click.option(
    "--cache-only",
    is_flag=True,
    help="Leave the result in your cache folder, and write nothing to the Python environment.",
)
def build_bridge(frameworks: tuple[str, ...], cache_only: bool) -> None:
    """Compile the bridges to PyTorch and Paddle now, so that no compiler is needed later.

    With no argument, it does so for each of the two that is installed.
    """
    from framework_core.bridges import building, paddle
    from framework_core.bridges.torch import native

    chosen = frameworks or [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    if not chosen:
        raise click.UsageError("neither PyTorch nor Paddle is installed")
    for name in chosen:
        library = native.build() if name == "torch" else paddle._build()
        try:
            click.echo(library if cache_only else building.install(library))
        except OSError as error:
            raise OSError(f"{error}. Pass --cache-only to leave the environment alone.") from error
