"""The plugin's options."""

from collections.abc import Mapping
from dataclasses import dataclass

from device_sdk import InvalidArgumentError
from device_sdk.plugin import Option

OPTIONS = (
    Option("device", "list only gpu, cpu or accelerator devices, or those with this in their name"),
    Option("variant", "the kernels to use: auto (the default), gpu or cpu", per_device=True),
    Option("index_bits", "auto (the default), or 64 for small tensors too", per_device=True),
    Option(
        "tune",
        "search the matmul tiles: off (the default), on (unless a result is kept) or again",
        per_device=True,
    ),
)

_SWITCH = {"1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


@dataclass(frozen=True)
class Settings:
    device: str
    variant: str
    index_bits: str
    tune: str

    @classmethod
    def parse(cls, options: Mapping[str, str]) -> "Settings":
        def one_of(key: str, *choices: str) -> str:
            given = options.get(key, choices[0])
            value = _SWITCH.get(given.lower(), given.lower())
            if value not in choices:
                raise InvalidArgumentError(
                    f"the option {key} must be one of {', '.join(choices)}, not {given!r}"
                )
            return value

        return cls(
            options.get("device", ""),
            one_of("variant", "auto", "gpu", "cpu"),
            one_of("index_bits", "auto", "64"),
            one_of("tune", "off", "on", "again"),
        )
