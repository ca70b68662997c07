"""Builds many calls into one program, which the host then runs from C.

The host chooses kernels, hands the plugin's compiler what it claims, and shares the temporaries.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from device_sdk._native import Array, Layout
from device_sdk.compiler import dispatch, observers, planner, selection, validation
from device_sdk.compiler.constants import constant_of
from device_sdk.compiler.selection import Argument, forced_ops
from device_sdk.compiler.steps import Plan, Route, Step
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops.values import Scalar, Value
from device_sdk.runtime.device import Device
from device_sdk.symbolic.integers import Symbols

__all__ = [
    "Program",
    "ProgramBuilder",
    "Route",
    "Scalar",
    "Value",
    "constant_of",
    "forced_ops",
    "is_observed",
    "is_validating",
    "route",
]

A = TypeVar("A", bound=Array)
#: For how many sets of extents a program keeps its executables.
_SHAPES = 32


class Program:
    """From `ProgramBuilder.finish`. Any threads may run it at once."""

    def __init__(self, builder: planner.Builder, plan: Plan, generation: int) -> None:
        self._device, self._plan, self._generation = builder.device, plan, generation
        self._fixed = plan.program, builder.layouts
        self._specialized = plan.specialize and functools.lru_cache(_SHAPES)(plan.specialize)

    @property
    def is_stale(self) -> bool:
        """Whether a tool such as `coverage` has started or stopped since. Then build it again."""
        return self._generation != dispatch.generation

    @property
    def falls_back(self) -> bool:
        """Whether any part of it runs on the host."""
        return bool(self._plan.fallbacks)

    @functools.cached_property
    def is_mostly_compiled(self) -> bool:
        """Whether the plugin's compiler has more of its ops than the kernels and the host have."""
        steps = self._plan.steps
        return sum(len(step.nodes) for step in steps) > sum(bool(step.op) for step in steps)

    def serves(self, extents: tuple[int, ...]) -> bool:
        """Whether these values of its symbols meet the guards, and the device takes its calls."""
        return self._specialized is None or self._specialized(extents) is not None

    def run(
        self, kind: type[A], arguments: tuple[Any, ...], extents: tuple[int, ...] = ()
    ) -> tuple[A, ...]:
        """Queues the work on the current stream, and gives the results as `kind`.

        `extents` has the value of each symbol, if there are any.
        """
        if (ready := self._specialized(extents) if self._specialized else self._fixed) is None:
            raise InvalidArgumentError(f"the program does not serve the extents {extents}")
        results = ready[0].replay(self._device, kind, arguments, ready[1])
        return results if type(results) is tuple else () if results is None else (results,)


class ProgramBuilder:
    """Builds a program for arguments like `examples`, which are arrays, numbers or None.

    Every run must have the same layouts. It must also have the very same frozen arrays, except at
    the positions in `varying`, where an offset that is not 0 may change too. Without `optimize`
    the calls are planned as eager ones are, which is quicker and relies on no frozen array.
    Layouts and scalar operands may hold the `symbols`, whose values each run then gives.
    """

    def __init__(
        self,
        device: Device,
        examples: Sequence[Any],
        *,
        varying: Collection[int] = (),
        optimize: bool = True,
        symbols: Symbols | None = None,
    ) -> None:
        self._generation = dispatch.generation
        self._builder = planner.Builder(
            device, examples, captured=optimize, varying=varying, symbols=symbols
        )
        #: What stands for each argument. The slot of argument `i` is `i`.
        self.arguments: Sequence[Any] = self._builder.arguments

    def locate(self, label: str) -> None:
        """Says where the calls from now on come from, for profiles and the porting tools."""
        self._builder.origin = label

    def call(
        self,
        name: str,
        operands: Sequence[Argument],
        attributes: Mapping[str, Any] | None = None,
        outs: Sequence[Value] = (),
    ) -> list[Value]:
        """Adds a call of an op, and gives its results. Without `outs` they are new temporaries."""
        op = self._builder.op(name)
        return self._builder.emit(op, operands, attributes or {}, outs)

    def call_back(
        self, function: Callable[..., None], inputs: Sequence[Value], outputs: Sequence[Value] = ()
    ) -> None:
        """Has each run call `function` with an array for each input and output, in that order.

        All earlier calls have been queued by then, and no later one has.
        """

        def step(*arrays: Array) -> None:
            function(*arrays)

        origin = self._builder.origin
        self._builder.steps.append(Step(step, inputs, outputs, origin=origin, is_barrier=True))

    def temporary(self, layout: Layout) -> Value:
        """New dense memory with this dtype and shape."""
        return self._builder.temporary(layout)

    def copy(self, source: Value, target: Value | None = None) -> Value:
        """Copies into `target`, or into a new temporary."""
        return self._builder.copy(source, target)

    def is_whole(self, value: Value) -> bool:
        """Whether a value is all of a temporary, densely."""
        return self._builder.is_whole(value)

    def finish(self, results: Sequence[Value]) -> Program:
        """Compiles what the plugin has claimed. The program returns `results`."""
        return Program(self._builder, self._builder.finish(results), self._generation)


def route(
    device: Device, name: str, operands: Sequence[Argument], attributes: Mapping[str, Any]
) -> Route:
    """How a program would run a call, were no op forced onto the host. Nothing is run.

    The answer is "host" if any part of it would run there, even a cast of an operand.
    """
    selector = selection.Selector(device, len(operands), compiler_first=True)
    selector.forced, selector.defers = frozenset(), True
    selector.emit(selector.op(name), operands, attributes)
    return "host" if any(step.fallback for step in selector.steps) else selector.route


def is_observed() -> bool:
    """Whether `coverage` or `compare` stands around the programs that are built now."""
    return bool(observers.active)


def is_validating() -> bool:
    """Whether the user has asked for costly checks, with DEVICE_SDK_VALIDATE."""
    return validation.is_enabled()
