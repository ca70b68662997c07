"""A checkpoint: the states of several objects in one file, each under its own prefix."""

from collections.abc import Mapping
from typing import Protocol

from device_sdk.host import DTypeError, InvalidArgumentError, files
from framework_core.io import checksum, safetensors
from framework_core.io.safetensors import PathLike
from framework_core.io.state import CheckpointError, State, Stateful, check_fit

_FORMAT, _VERSION = "framework_core.checkpoint", 1


class Part(Protocol):
    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> None: ...


def _combined(parts: Mapping[str, Part]) -> State:
    if not parts:
        raise InvalidArgumentError("name the parts of the checkpoint, such as model=model")
    for prefix, part in parts.items():
        if not prefix.isidentifier():
            raise InvalidArgumentError(f"{prefix!r} cannot be the name of a part")
        if not hasattr(part, "state_dict"):
            raise DTypeError(f"{prefix} is a {type(part).__name__}, which has no state_dict")
    return {
        f"{prefix}.{name}": x
        for prefix, part in parts.items()
        for name, x in part.state_dict().items()
    }


def save(path: PathLike, /, **parts: Part) -> None:
    """Writes modules, optimisers, scalers, loaders and generators to one file, atomically."""
    safetensors.write(path, _combined(parts), {_FORMAT: str(_VERSION), checksum.KEY: ""})


def load(path: PathLike, /, **parts: Part) -> None:
    """Restores the parts named, and ignores others. If one does not fit, none is changed."""
    own = _combined(parts)
    tensors, metadata = safetensors.read(path)
    version = metadata.get(_FORMAT)
    if version is None:
        raise CheckpointError(f"{path} is no checkpoint; pass what `read` finds to load_state_dict")
    try:
        files.check_version(version.isdecimal() and int(version[:12]), _VERSION)
    except InvalidArgumentError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    given = {name: x for name, x in tensors.items() if name.partition(".")[0] in parts}
    check_fit(own, given, str(path))
    states = {
        prefix: {name: given[f"{prefix}.{name}"] for name in part.state_dict()}
        for prefix, part in parts.items()
    }
    for prefix, part in parts.items():
        if isinstance(part, Stateful):
            part._check_ranges(states[prefix], f"the part {prefix} of {path}")
    for prefix, part in parts.items():
        part.load_state_dict(states[prefix])
