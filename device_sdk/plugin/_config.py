"""What a plugin declares of its threading and options, and what the host gives it."""

import enum
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Protocol

from device_sdk.abi import C


class Threading(enum.IntEnum):
    """How the host may call a plugin and all its devices. The host enforces it."""

    SERIALISED = C.DSDK_THREADING_SERIALISED  # any thread, one call at a time
    CONCURRENT = C.DSDK_THREADING_CONCURRENT  # any threads at once, on one stream or executable too
    DEDICATED = C.DSDK_THREADING_DEDICATED  # one thread makes every call


@dataclass(frozen=True)
class Option:
    """An option that the plugin understands. The host refuses every key that is not declared."""

    key: str
    help: str  # one line, with the default
    _: KW_ONLY
    per_device: bool = False  # whether `Plugin.open` reads it


@dataclass(frozen=True)
class Config:
    options: Mapping[str, str]  # those that the user set
    cache_dir: Path  # this plugin's own; it may not exist yet, and processes share it


class Host(Protocol):
    """The host's services. Any thread may call them, until `Plugin.close` returns."""

    def log(self, level: int, message: str) -> None:
        """`level` is one of the `logging` module's."""

    def report_device_lost(self, index: int, message: str) -> None:
        """Reports a loss that was noticed outside any call, by a watchdog for example."""
