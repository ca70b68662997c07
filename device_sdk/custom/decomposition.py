"""A custom op's decomposition, as a function like those of the catalogue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.custom.signature import Form
from device_sdk.errors import DTypeError, InvalidArgumentError
from device_sdk.ops import CATALOGUE, expression

_NUMBER = bool | int | float
#: The positions at which an absent operand leaves the other one as it is.
_NEUTRAL = {"add": (0, 1), "multiply": (0, 1), "subtract": (1,), "divide": (1,)}


def _transpose(x: Layout, *, axes: Sequence[int] | None = None) -> tuple[Layout, int]:
    return views.permute(x, (*range(len(x.shape) - 2), -1, -2) if axes is None else axes), 0


def _expand_dims(x: Layout, *, axis: int = -1) -> tuple[Layout, int]:
    return views.index(x, (slice(None),) * views.normalize_axis(axis, len(x.shape) + 1) + (None,))


def _chunk(x: Layout, *, parts: int = 2, index: int = 0, axis: int = -1) -> tuple[Layout, int]:
    axis = views.normalize_axis(axis, len(x.shape))
    parts, index = views.as_int(parts, "parts"), views.as_int(index, "index")
    if not 0 <= index < parts or x.shape[axis] % parts:
        raise InvalidArgumentError(f"an axis of {x.shape[axis]} has no chunk {index} of {parts}")
    length = x.shape[axis] // parts
    return views.index(x, (slice(None),) * axis + (slice(index * length, (index + 1) * length),))


#: What a decomposition may call besides ops. Each gives a layout and a shift in bytes.
VIEWS: dict[str, Callable[..., tuple[Layout, int]]] = {
    "transpose": _transpose,
    "expand_dims": _expand_dims,
    "chunk": _chunk,
}


def _step(o: Any, name: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    if name in VIEWS:
        (x,) = operands
        if isinstance(x, _NUMBER):
            raise DTypeError(f"{name} takes a tensor, not {x}")
        return x and x.viewed(*VIEWS[name](x.layout, **attributes))
    for position in _NEUTRAL.get(name, ()):
        if operands[position] is None:
            return operands[1 - position]
    op = None if name in ("copy", "cast") else CATALOGUE.get(name)  # those two ask for a tensor
    if op and op.elementwise and all(isinstance(x, _NUMBER) for x in operands):
        # A number stays one, so that it takes the dtype of the tensor that it meets.
        return op.evaluate(*map(np.asarray, operands), **attributes)[0].item()
    return getattr(o, name)(*operands, **attributes)


@dataclass(frozen=True)
class Decomposition:
    """Takes a kernel's operands. `o` offers the ops."""

    form: Form
    terms: tuple[expression.Term, ...]

    def results(self, o: Any, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """In the dtypes that the expression leaves them in."""
        names = self.form.bind(inputs, attributes)[0]
        names.update(zip((x.name for x in self.form.inputs), inputs, strict=True))
        results = expression.evaluate(
            self.terms, names, lambda name, /, *given, **keywords: _step(o, name, given, keywords)
        )
        for output, result in zip(self.form.outputs, results, strict=True):
            if not hasattr(result, "shape"):
                raise DTypeError(f"the decomposition gives {output.name} as {result!r}, no tensor")
        return list(results)
