"""State: the named tensors and numbers from which an object can carry on."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np

from device_sdk.host import HostArray, InvalidArgumentError, transfer
from framework_core.core.tensor import Tensor

State: TypeAlias = Mapping[str, Tensor | HostArray]


class CheckpointError(InvalidArgumentError):
    """A file is damaged, or its tensors do not fit what they are loaded into."""


def _described(x: Any) -> str:
    if not isinstance(x, Tensor | np.ndarray):
        return f"a {type(x).__name__}"
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def check_fit(own: State, given: State, source: str) -> None:
    """Raises unless both have the same names, dtypes and shapes."""
    problems = [
        f"{name!r} is {_described(given[name])}, not {_described(x)}"
        for name, x in own.items()
        if name in given and _described(given[name]) != _described(x)
    ]
    problems += [f"{name!r} is missing" for name in own if name not in given]
    problems += [f"{name!r} is not expected" for name in given if name not in own]
    if problems:
        rest = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(f"{source} does not fit: {'; '.join(problems[:5])}{rest}")


class Stateful:
    """A subclass names its state: attributes in `_NUMBERS`, and whatever `_arrays` returns."""

    _NUMBERS: ClassVar[Mapping[str, str]] = {}  # to the dtype in which each is stored
    #: By the last part of a number's name: its least value, and one that it stays below.
    _RANGES: ClassVar[Mapping[str, tuple[float, float]]] = {}

    def _arrays(self) -> State:
        return {}

    def state_dict(self) -> dict[str, Tensor | HostArray]:
        """The state by name. Its tensors are not copies: they share this object's memory."""
        arrays = self._arrays().items()
        state = {name: x.detach() if isinstance(x, Tensor) else x.copy() for name, x in arrays}
        return state | {n: np.asarray(getattr(self, n), t) for n, t in self._NUMBERS.items()}

    def _check_ranges(self, state: State, source: str) -> None:
        for name, x in state.items():
            limits = self._RANGES.get(name.rpartition(".")[2])
            if limits and not x.shape and not limits[0] <= x.item() < limits[1]:
                raise CheckpointError(f"{source} is damaged: {name!r} cannot be {x.item()}")

    def load_state_dict(self, state: State) -> None:
        """Copies `state` into this object. If it does not fit, nothing is changed."""
        source = f"the state for {type(self).__name__}"
        check_fit(self.state_dict(), state, source)
        self._check_ranges(state, source)
        for name, target in self._arrays().items():
            if isinstance(target, Tensor):
                transfer.write(target, np.asarray(state[name]))
            else:
                target[...] = np.asarray(state[name])
        for name in self._NUMBERS:
            setattr(self, name, state[name].item())
