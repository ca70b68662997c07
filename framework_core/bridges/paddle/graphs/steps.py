"""One kernel at one set of shapes and attributes, as a tape holds it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from device_sdk.host import Device, DType, Layout, Shape
from device_sdk.host.interception import tracing
from framework_core.bridges.paddle.calls import fit
from framework_core.bridges.paddle.kernels.common import dense
from framework_core.bridges.paddle.kernels.table import LOWERINGS, Function, Outs
from framework_core.core.formula import reshaped
from framework_core.core.per_call import per_call
from framework_core.core.tensor import Tensor
from framework_core.graph.tracing import Tracer


def _item(results: Any, index: int) -> Any:
    if not isinstance(results, tuple | list):
        return None if index else results
    return results[index] if index < len(results) else None


def _flat(items: Sequence[Any]) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, tuple) else (item,))]


@dataclass(eq=False, slots=True)
class Step:
    """Among the lowering's `arguments`, a Layout stands for each tensor that has elements."""

    device: Device
    name: str
    function: Function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outs: Outs
    is_random: bool
    operand_count: int = 0
    result_count: int = 0

    def _filled(self, argument: Any, operands: Iterator[Tensor]) -> Any:
        if isinstance(argument, tuple):
            return tuple(self._filled(x, operands) for x in argument)
        if not isinstance(argument, Layout):
            return argument
        x = next(operands)
        if LOWERINGS[self.name].takes_views:  # its attributes describe Paddle's own strides
            x = dense(x)
        return x if x.shape == argument.shape else reshaped(x, argument.shape)

    def call(self, operands: Sequence[Tensor], key: Any) -> list[Tensor | None] | None:
        """A result for each output that Paddle wants, or None if the lowering declines."""
        keywords = self.keywords | {"key": key} if self.is_random else self.keywords
        results = self.function(*self._filled(self.arguments, iter(operands)), **keywords)
        if isinstance(results, str):
            return None
        found = []
        for i, group in enumerate(self.outs):
            given = results if len(self.outs) == 1 else _item(results, i)
            for j, expected in enumerate(_flat([group])):
                if expected is not False:
                    x = _item(given, j)
                    found.append(None if x is None else fit(x, expected)[0])
        return found


def describe(
    device: Device, name: str, dtype: DType, function: Function, *call: Any
) -> tuple[Step, bool, tuple[tuple[str, Shape] | None, ...]] | None:
    """Traces a call to learn its results' dtypes and shapes. None if it must run by itself.

    `call` has the names of the lowering's keywords, its arguments and its `outs`.
    """
    names, arguments, outs = call[0] or (), *call[1:]
    if "target" in names or "group" in names:
        return None
    known = {"device": device, "dtype": dtype, "outs": outs, "in_place": False}
    keywords = {name: known[name] for name in names if name != "key"}
    step = Step(device, name, function, arguments, keywords, outs, "key" in names)
    tracer, layouts = Tracer(), [x for x in _flat(arguments) if isinstance(x, Layout)]
    operands: list[Any] = [tracer.allocate(Tensor, device, x, i) for i, x in enumerate(layouts)]
    try:
        with tracing(tracer):
            results = step.call(operands, per_call(int, int))
    except Exception:  # it reads values, or fails: by itself it then raises under Paddle's op
        return None
    if results is None or any(x.is_written for x in tracer.buffers.values()):
        return None
    given = [x for x in results if x is not None]
    if any(x._is_fake and x._block and x._block not in tracer.buffers for x in given):
        return None  # it passes on an input that has no memory
    step.operand_count, step.result_count = len(operands), len(given)
    described = tuple(None if x is None else (x.dtype.name, x.shape) for x in results)
    return step, step.is_random, described
