"""Turns the ops that one eager call runs into a program, which a shim can launch without Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from device_sdk._native import Array, Layout, Op, current_tracer, export_recorded, swap_tracer
from device_sdk.compiler import dispatch, planner
from device_sdk.ops.values import Value
from device_sdk.runtime.device import Device

#: Past these, a call spends its time in kernels, and a recording would only hold memory.
_MAX_CALLS, _MAX_BYTES = 32, 1 << 26

_bound: Callable[..., Op] = functools.cache(dispatch.make_op)


class Recording:
    """From its creation until `finish`, this thread's ops run as usual and are written down.

    The caller promises that they follow from the layouts of `arguments` and how those overlap.
    It gives up by itself when values move to or from the host, or other memory is read.
    """

    def __init__(self, arguments: Sequence[Array]) -> None:
        self._arguments = tuple(arguments)
        self._calls: list[tuple[str, Sequence[Any], dict[str, Any], Sequence[Array], bool]] = []
        self._bytes = 0
        if current_tracer() is None:
            swap_tracer(self)

    @staticmethod
    def give_up() -> None:
        """Ends this thread's recording, if any: the call depends on more than its arguments."""
        if type(current_tracer()) is Recording:
            swap_tracer(None)

    def finish(self, results: Sequence[Array] | None) -> int:
        """The address of a `bridge_program` that makes `results`, or 0 if there can be none."""
        is_whole = current_tracer() is self
        if is_whole:
            swap_tracer(None)
        try:
            return self._export(results) if is_whole and results is not None else 0
        except KeyError:  # of memory that is neither an argument nor written by a call
            return 0

    def _export(self, results: Sequence[Array]) -> int:
        builder = planner.Builder(self._arguments[0].device, self._arguments)
        pairs = list(zip(self._arguments, builder.arguments, strict=True))
        places: dict[int, tuple[Value, int]] = {x._block: (v, x._offset) for x, v in pairs[::-1]}
        written = set()

        def place(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            value, offset = places[x._block]
            return value.viewed(x._layout, x._offset - offset)

        for name, operands, keywords, outputs, are_given in self._calls:
            given = [*map(place, operands)]
            for x in outputs if are_given else ():
                if x._block not in places:
                    whole = Layout(x.dtype, (-(-x._bytes // x.dtype.itemsize),))
                    places[x._block] = builder.temporary(whole), 0
            outs = [*map(place, outputs)] if are_given else []
            made = builder.emit(builder.op(name), given, keywords, outs)
            written |= {x.slot for x in outs}
            if not are_given:
                places |= {x._block: (v, x._offset) for x, v in zip(outputs, made, strict=True)}
        values = [*map(place, results)]
        slots = {x.slot for x in values}
        if len(slots) < len(values) or any(x.offset or x.slot < len(pairs) for x in values):
            return 0
        return export_recorded(builder.finish(values).program, self._arguments, written)

    # What the native host calls.

    def call(
        self,
        name: str,
        device: Device,
        operands: Sequence[Any],
        outs: Sequence[Array],
        keywords: dict[str, Any],
        kind: type[Array],
    ) -> Any:
        keywords = {key: x for key, x in keywords.items() if key not in ("out", "device")}
        swap_tracer(None)  # and it stays so if the op raises
        result = _bound(name, kind)(*operands, **keywords, out=tuple(outs) or None, device=device)
        outputs = outs or (result if type(result) is tuple else (result,))
        self._calls.append((name, operands, keywords, outputs, bool(outs)))
        self._bytes += 0 if outs else sum(x._bytes for x in outputs)
        is_plain = device is self._arguments[0].device and all(x._block for x in outputs)
        if is_plain and len(self._calls) <= _MAX_CALLS and self._bytes <= _MAX_BYTES:
            swap_tracer(self)
        return None if outs else result

    def allocate(self, kind: type[Array], device: Device, layout: Layout) -> Array:
        swap_tracer(None)
        array = kind._allocate(device, layout)
        swap_tracer(self)
        return array

    def upload(self, x: Array, source: Any) -> None:
        self.give_up()
        x._upload(source)

    def download(self, x: Array, target: Any) -> None:
        self.give_up()
        x._download(target)

    def refuse_read(self, x: Array) -> int:
        self.give_up()
        return x._map()

    def switch_to(self, stream: object) -> None:
        self.give_up()
