"""Conformance samples for a custom op, drawn from its signature."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.custom.signature import UNKNOWN, Attribute, Form
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError, OutOfRangeError, PluginLoadError
from device_sdk.ops.definition import Signature
from device_sdk.ops.sampling import Draw, Sample

_MAX_ELEMENTS = 1 << 20
#: An op may refuse a call, so later attempts round each extent up to these.
_MULTIPLES = (1, 1, 2, 1, 2, 4, 3, 8, 16, 32, 64, 128)

_Attempt = tuple[list[Shape | None], dict[str, Any]]


def _candidates(attribute: Attribute) -> tuple[Any, ...]:
    default = attribute.default
    if len(attribute.choices) > 1 or isinstance(default, str | tuple):
        return attribute.choices
    if isinstance(default, bool):
        return default, not default
    if isinstance(default, int):
        return default, default + 1
    return (default, default * 1.75, default * 0.3) if default else (default, 0.75)


def _shapes(form: Form, names: dict[str, Any], batch: Shape, unnamed: int) -> list[Shape | None]:
    shapes = (x.shape(names, batch) for x in form.inputs)
    return [tuple(unnamed if n == UNKNOWN else n for n in shape) for shape in shapes]


def _attempts(form: Form, draw: Draw) -> Iterator[Callable[[], _Attempt]]:
    free = sorted(set().union(*(x.names for x in form.inputs)) - form.attributes.keys())

    def drawn(number: int, multiple: int) -> _Attempt:
        keywords = form.defaults
        if number % 3 < 2:
            keywords = {name: draw.choice(_candidates(x)) for name, x in form.attributes.items()}
        axes = list(draw.extents(len(free), minimum=int(number > 0)))
        listed = any(x.extents != (...,) and ... in x.extents for x in form.inputs)
        axes += draw.batch() if listed else draw.shape(minimum=int(number > 0))
        axes = [-(-min(n, _MAX_ELEMENTS >> number) // multiple) * multiple for n in axes]
        names = keywords | dict(zip(free, axes, strict=False))
        unnamed = draw.choice((1, 2, 5)) * multiple
        shapes = _shapes(form, names, tuple(axes[len(free) :]), unnamed)
        kept = [not x.optional or draw.choice((False, True, True)) for x in form.inputs]
        return [shape if keep else None for shape, keep in zip(shapes, kept, strict=True)], keywords

    def uniform(extent: int, rank: int) -> _Attempt:
        names = form.defaults | dict.fromkeys(free, extent)
        return _shapes(form, names, (extent,) * rank, extent), form.defaults

    for number, multiple in enumerate(_MULTIPLES):
        yield partial(drawn, number, multiple)
    for extent in (2, 3, 4, 8, 16, 32, 64, 128, 1):
        for rank in range(5):
            yield partial(uniform, extent, rank)


def _index_limit(form: Form, layouts: list[Layout | None]) -> int | None:
    """What is a position along every axis of the operands that an index could point into."""
    pairs = zip(form.inputs, layouts, strict=True)
    targets = [x for tensor, x in pairs if x and not _holds_positions(tensor.dtype)]
    return min((extent for x in targets for extent in x.shape), default=None)


def _holds_positions(dtype: DType | None) -> bool:
    return dtype is not None and dtype in (dtypes.int32, dtypes.int64)


def sample(
    name: str, form: Form, rule: Callable[..., Signature], tame: bool, draw: Draw, dtype: DType
) -> Sample:
    """The first drawn call that the rule takes. `tame` values do not overflow in long sums."""
    reason: object = "every call is too large"
    for attempt in _attempts(form, draw):
        try:
            shapes, keywords = attempt()
            layouts = [
                None if shape is None else Layout(dtype if x.dtype is None else x.dtype, shape)
                for x, shape in zip(form.inputs, shapes, strict=True)
            ]
            outputs = rule(*layouts, **keywords).outputs
        except (InvalidArgumentError, OutOfRangeError, DTypeError) as error:
            reason = error
            continue
        limit = _index_limit(form, layouts)
        positions = [
            x and _holds_positions(t.dtype) for t, x in zip(form.inputs, layouts, strict=True)
        ]
        largest = max(math.prod(x.shape) for x in (*layouts, *outputs) if x)
        if largest <= _MAX_ELEMENTS and not (limit == 0 and any(positions)):
            break
    else:
        raise PluginLoadError(f"{name} takes no {dtype} sample of its signature: {reason}")

    def array(layout: Layout, indexes: object) -> HostArray:
        if indexes and limit is not None:
            return draw.rng.integers(limit, size=layout.shape, dtype=layout.dtype)
        return draw.array(layout.shape, layout.dtype, tame=tame)

    operands = [x and array(x, p) for x, p in zip(layouts, positions, strict=True)]
    return Sample(operands, keywords)
