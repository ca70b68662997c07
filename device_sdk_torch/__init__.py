"""What `import torch` calls, through the entry-point group `torch.backends`.

Every PyTorch program of the environment imports this, so it stands outside the SDK's packages and
loads them only when there is a plugin to register. An exception here would break that import.
"""

import logging
import os

__all__ = ["load_by_default"]

_VARIABLE = "DEVICE_SDK_TORCH"


def _load(target: str, alias: str | None, *, is_requested: bool) -> None:
    try:
        from framework_core.bridges.torch import autoload

        autoload.load(target, alias, is_requested=is_requested)
    except Exception as error:
        logging.getLogger(__name__).warning("PyTorch cannot use the plugin %s: %s", target, error)


def load_from_environment() -> None:
    if target := os.environ.get(_VARIABLE, "").strip():
        _load(target, os.environ.get("DEVICE_SDK_TORCH_ALIAS") or None, is_requested=True)


def load_by_default(name: str, /, *, alias: str | None = None) -> None:
    """For the `torch.backends` entry point of a plugin's own package. It never raises.

    It registers the plugin unless DEVICE_SDK_TORCH is set, even to nothing, or another extension
    has taken PyTorch's slot for a device.
    """
    if _VARIABLE not in os.environ:
        _load(name, alias, is_requested=False)
