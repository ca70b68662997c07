"""Turns a function of tensors into a program, call for call, and runs that in its place.

Unlike `to_static`, it has no passes and no guards. So each write goes straight to where the
function says, and a run costs a few microseconds.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from device_sdk.host import Device, Layout, views
from device_sdk.host.interception import current_tracer, tracing
from device_sdk.host.programs import Program, ProgramBuilder, Value
from framework_core.core.tensor import Tensor

#: A tensor's layout, whether it has an offset, and whether it is frozen.
_Traits = tuple[Layout, bool, bool] | None


class _Tracer:
    def __init__(self, device: Device, examples: Sequence[Tensor]) -> None:
        self.builder = ProgramBuilder(device, examples, varying=range(len(examples)))
        pairs = zip(examples, self.builder.arguments, strict=True)
        self._places: dict[int, tuple[Tensor, Value]] = {x._block: (x, value) for x, value in pairs}

    def place(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        whole, value = self._places[x._block]
        return value.viewed(x._layout, x._offset - whole._offset)

    def call(
        self, name: str, device: Device, operands: Any, outs: Any, keywords: Any, kind: Any
    ) -> Tensor | None:
        attributes = {key: x for key, x in keywords.items() if key not in ("out", "device")}
        given, targets = ([*map(self.place, each)] for each in (operands, outs))
        (value,) = self.builder.call(name, given, attributes, targets)
        if outs:
            return None
        result = Tensor._fake(device, value.layout)
        self._places[result._block] = result, value
        return result


def _example(device: Device, layout: Layout, has_offset: bool, is_frozen: bool) -> Tensor:
    """It shares memory with no other, whatever the first call's tensors do."""
    shift = layout.dtype.itemsize * has_offset - layout.low
    size = views.span(layout).size + has_offset
    whole = Tensor._fake(device, Layout(layout.dtype, (size,)))
    if is_frozen:
        whole._freeze()
    return whole._view(layout, shift)


def _build(function: Any, options: Any, device: Device, traits: Sequence[_Traits]) -> Program:
    examples = [each and _example(device, *each) for each in traits]
    tracer = _Tracer(device, [x for x in examples if x is not None])
    with tracing(tracer):
        results = function(options, *examples)
    return tracer.builder.finish([*map(tracer.place, results)])


@functools.lru_cache(maxsize=512)
def _holder(*key: Hashable) -> list[Program]:
    return []


def run(
    function: Callable[..., Sequence[Tensor]], options: Hashable, *given: Tensor | None
) -> Sequence[Tensor]:
    """`function(options, *given)`, which returns new tensors and uses only ops with one result.

    It may write to those of `given` that share no memory with another. The first is not None.
    """
    if current_tracer():
        return function(options, *given)
    assert given[0] is not None
    traits = tuple([None if x is None else (x._layout, x._offset > 0, x._constant) for x in given])
    held = _holder(function, options, given[0].device, traits)
    if not held or held[0].is_stale:
        held[:] = [_build(function, options, given[0].device, traits)]
    return held[0].run(Tensor, tuple([x for x in given if x is not None]))
