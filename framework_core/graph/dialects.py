"""What the operations of each dialect take and give.

`dsdk` is the catalogue. A plugin's custom ops are a dialect of its name. `graph` and `collective`
are below.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from device_sdk.host import Device, DTypeError, InvalidArgumentError, Layout
from device_sdk.host.backends import Backend
from device_sdk.host.ops import OpDef, Operand, Signature
from device_sdk.host.symbolic import example, symbols_of
from framework_core.graph.data import Data


class Inferred(NamedTuple):
    results: tuple[Layout | type, ...]
    definition: OpDef | None = None
    signature: Signature | None = None


def _check_within(source: Layout, layout: Layout, offset: int) -> None:
    source, layout, offset = source.example, layout.example, example(offset)
    inside = source.low <= offset + layout.low and offset + layout.high <= source.high
    if layout.size and not inside:
        raise InvalidArgumentError(f"{layout} at byte {offset} is not within {source}")


def _constant(*, data: Data) -> tuple[Layout]:
    return (data.layout,)


def _empty(*, layout: Layout) -> tuple[Layout]:
    """Unspecified elements."""
    return (layout,)


def _view(source: Layout, *, layout: Layout, offset: int) -> tuple[Layout]:
    """The memory of the source under another layout."""
    _check_within(source, layout, offset)
    return (layout,)


def _extent(*, value: float) -> tuple[type]:
    """A number that follows the symbols."""
    return (value.__class__,)


def _update(source: Layout, part: Layout, *, layout: Layout, offset: int) -> tuple[Layout]:
    """The source, but with `part` in the elements of this view of it."""
    _check_within(source, layout, offset)
    if (part.dtype, part.shape) != (layout.dtype, layout.shape):
        raise InvalidArgumentError(f"{part} does not fit {layout}")
    return (source,)


def _store(target: Layout, contents: Layout) -> tuple[()]:
    """Once the graph has run, the memory of its input `target` holds `contents`."""
    if target != contents:
        raise InvalidArgumentError(f"{contents} cannot be stored in {target}")
    return ()


def _collective(
    *sources: Layout, call: Callable[..., None], layouts: tuple[Layout, ...] | None = None
) -> tuple[Layout, ...]:
    """Each run gives `call` the sources and the results, all dense.

    Without `layouts` it works in place: it gets one array, which holds the source at first.
    """
    if layouts is not None:
        return layouts
    (source,) = sources
    return (Layout(source.dtype, source.shape),)


#: What the names of collectives start with. Every one has side effects.
COLLECTIVE = "collective."
_STRUCTURE: dict[str, Callable[..., tuple[Any, ...]]] = {
    f"graph{rule.__name__.replace('_', '.')}": rule
    for rule in (_constant, _empty, _view, _extent, _update, _store)
}


def infer(
    device: Device, name: str, types: tuple[Operand, ...], attributes: Mapping[str, Any]
) -> Inferred:
    """Checks an operation, and gives the types of its results."""
    is_collective = name.startswith(COLLECTIVE) and "call" in attributes  # else a plugin's op
    rule: Any = _collective if is_collective else _STRUCTURE.get(name)
    if rule is None:
        call = device, name, types, tuple(attributes.items()), repr(attributes)
        if (symbols := symbols_of(*types, *attributes.values())) is None:
            return _infer_op(*call)
        key = name, types, call[-1]  # the rule leaves its guards with these symbols
        found = symbols.memo[key] = symbols.memo.get(key) or _infer_op.__wrapped__(*call)
        return found
    try:
        return Inferred(rule(*types, **attributes))
    except (TypeError, AttributeError) as error:
        raise DTypeError(f"{name} has the wrong operands or attributes: {error}") from None


@functools.lru_cache(maxsize=4096)
def _infer_op(
    device: Device, name: str, types: tuple[Operand, ...], attributes: Any, bits: str
) -> Inferred:
    """`attributes` are pairs. `bits` tells 0.0 from -0.0 among them, and 1 from True."""
    definition = Backend.of(device).op(name.removeprefix("dsdk."))
    signature = definition.signature(types, dict(attributes), device.info.has_float64)
    outputs = zip(signature.outputs, signature.result_shapes, strict=True)
    return Inferred(tuple(Layout(x.dtype, shape) for x, shape in outputs), definition, signature)
