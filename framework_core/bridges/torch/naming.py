"""The names that PyTorch accepts for a device."""

import re
from collections.abc import Collection

from device_sdk.host import InvalidArgumentError

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_LEGAL = re.compile("[a-z][a-z_]*")
#: PyTorch's own device types, besides those that are attributes of `torch`.
_RESERVED = re.compile("ipu|mkldnn|opengl|opencl|ideep|hip|ve|fpga|maia|xla|lazy|vulkan|meta|hpu")


def spelled_out(name: str) -> str:
    """acme2 becomes acme_two, because PyTorch would read the digit as a device's index."""
    words = re.sub(r"\d", lambda digit: f"_{_DIGITS[int(digit[0])]}_", name)
    return name if words == name else re.sub("_+", "_", words).strip("_")


def is_free(alias: str, taken: Collection[str]) -> bool:
    is_used = alias in taken or _RESERVED.fullmatch(alias) or alias == "privateuseone"
    return bool(_LEGAL.fullmatch(alias)) and not is_used


def checked(alias: str, taken: Collection[str]) -> str:
    if not _LEGAL.fullmatch(alias):
        raise InvalidArgumentError(
            f"PyTorch cannot name a device {alias!r}: an alias has small letters and underscores"
        )
    if not is_free(alias, taken):
        raise InvalidArgumentError(
            f'PyTorch already uses the name {alias!r}. Give another: alias="my_{alias}", or '
            f"DEVICE_SDK_TORCH_ALIAS=my_{alias}"
        )
    return alias
