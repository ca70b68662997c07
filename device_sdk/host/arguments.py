"""Checks of a user's arguments, so that a framework's errors read as the catalogue's do."""

from device_sdk.errors import suggestion
from device_sdk.ops.rules import one_of
from device_sdk.ops.windows import pair

__all__ = ["one_of", "pair", "suggestion"]
