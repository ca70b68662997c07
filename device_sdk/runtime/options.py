"""Where plugins' options and cache folders come from."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from device_sdk.errors import InvalidArgumentError


class Setting(NamedTuple):
    target: str  # a plugin, a device, or "" for every plugin that declares the key
    key: str
    value: str


def split_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InvalidArgumentError(f"the option {text!r} is not of the form KEY=VALUE")
    return key.strip(), as_text(value.strip())


def from_environment() -> list[Setting]:
    """DEVICE_SDK_OPTIONS: `[TARGET.]KEY=VALUE`, separated by commas."""
    settings = []
    for item in filter(str.strip, os.environ.get("DEVICE_SDK_OPTIONS", "").split(",")):
        try:
            name, value = split_pair(item)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"DEVICE_SDK_OPTIONS: {error}") from None
        target, _, key = name.rpartition(".")
        settings.append(Setting(target.lower(), key, value))
    return settings


def select(settings: Iterable[Setting], target: str) -> dict[str, str]:
    return {setting.key: setting.value for setting in settings if setting.target == target}


def as_text(value: object) -> str:
    """As a plugin gets it, in a C string."""
    text = str(int(value)) if isinstance(value, bool) else str(value)
    if any(x == "\0" or "\ud800" <= x <= "\udfff" for x in text):
        raise InvalidArgumentError(f"the option's value {text!r:.80} is not UTF-8 text")
    return text


def cache_dir(plugin: str) -> Path:
    root = os.environ.get("DEVICE_SDK_CACHE_DIR")
    if not root:
        root = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/device-sdk"
    return Path(os.path.expanduser(root)).absolute() / plugin  # noqa: PTH111 - needs no home
