"""Plans ops as a program: one call for the eager path, or all those of a captured graph."""

from collections.abc import Collection, Sequence
from typing import Any

from device_sdk._native import Array, Layout, Program
from device_sdk.compiler import (
    inner_copies,
    memory_planning,
    observers,
    partitioning,
    routing,
    validation,
)
from device_sdk.compiler.selection import Selector
from device_sdk.compiler.steps import Claim, Keywords, Plan, Step
from device_sdk.errors import DeviceError, InvalidArgumentError
from device_sdk.ops.definition import OpDef
from device_sdk.ops.values import Scalar, Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.tables import Compiler
from device_sdk.symbolic.integers import Symbols
from device_sdk.symbolic.recipes import Deferred, Recipe, substitute


def _argument(position: int, operand: Any, *, is_symbolic: bool) -> Any:
    if isinstance(operand, Array):
        layout = operand._layout if is_symbolic else operand._layout.example
        return Value(layout, position, -1, 0, operand._alignment, operand._constant)
    return None if operand is None else Scalar(type(operand), position)


def _nothing(*operands: Any) -> None:
    """A step that only makes the host allocate its operands."""


class Builder(Selector):
    """A program for arguments like these: arrays, Python scalars and None.

    If `captured`, the plugin's compiler comes before its kernels, temporaries share buffers, and
    the program relies on each frozen array to be that very one. At the positions in `varying` it
    may be another, and an offset that is not 0 may be any. A `cautious` program is the slow path of
    another, whose range check has failed. Layouts may hold the `symbols`.
    """

    def __init__(
        self,
        device: Device,
        arguments: Sequence[Any],
        *,
        captured: bool = False,
        varying: Collection[int] = (),
        cautious: bool = False,
        symbols: Symbols | None = None,
    ) -> None:
        super().__init__(device, len(arguments), compiler_first=captured)
        self.captured = captured
        self.symbols, self.validate = symbols, validation.is_enabled()
        self.arguments = [_argument(*x, is_symbolic=bool(symbols)) for x in enumerate(arguments)]
        for slot in varying:
            if isinstance(x := self.arguments[slot], Value) and x.base_alignment:
                x.base_alignment = x.dtype.itemsize
        self._constants = {
            slot: x
            for slot, x in enumerate(arguments if captured and not self.validate else ())
            if isinstance(x, Array) and x._constant and slot not in varying
        }
        self._kept: list[object] = []
        self.defers, self._cautious = captured, cautious

    def finish(self, results: Sequence[Value] = ()) -> Plan:
        """Compiles what was claimed. The program returns `results`."""
        first, wanted = self.argument_count, {x.slot for x in results}
        steps, router = self.steps, None
        if self.deviations and not self.is_judged:
            router = routing.Router(
                self, self._constants, self._kept, Builder, self.symbols, cautious=self._cautious
            )
        if (compiler := self.compiler) and any(isinstance(s.action, Claim) for s in steps):
            self.compiler_first, kept = False, wanted.union(range(first))
            if compiler.inner_copies:
                steps = inner_copies.rewrite(self, self.arguments, kept)
            steps = self._partitioned(steps, compiler, kept, router)
        if router:
            steps = router.checked(steps)
        touched = {x.slot for step in steps for x in step.values if x}
        if unmade := [x for x in results if x.slot >= first and x.slot not in touched]:
            steps = [*steps, Step(_nothing, (), unmade)]
        final = steps
        if self.symbols and (self.validate or observers.active):  # the tools deal in numbers
            self.symbols.pin()
            given = steps, self.selections
            final, self.selections = substitute(given, self.symbols, self.symbols.examples)
        if self.validate:
            final = [validation.guarded(self.device, s) if s.is_launch else s for s in final]
        for observer in observers.active:
            if observer._observes(self.device):
                final = observer._observe(self.device, final, self.selections)

        ready, sizes = Step(_nothing, (), results), self.temporaries
        if self.captured:
            slots, sizes = memory_planning.share(final, sizes, first, wanted)
            final, ready = [step.renamed(slots) for step in final], ready.renamed(slots)
        written = {x.slot for step in steps for x in step.outputs if x.slot < first}
        parts: Any = (
            first,
            tuple(sizes),
            tuple(self.scalars),
            tuple((s.action, tuple(x and x.place() for x in s.values)) for s in final),
            tuple(x.place() for x in ready.outputs),
            tuple(written),
        )
        if self.symbols is None:
            return Plan(Program(*parts), self.route, steps, self._kept)
        recipe = Recipe(self.symbols, len(self.symbols.symbols))
        recipe.check_guards()
        specialize = recipe.finish((Deferred(Program, *parts), self.layouts))
        if (made := specialize(self.symbols.examples)) is None:
            raise DeviceError(f"{self.device} declined a call that it had accepted")
        return Plan(made[0], self.route, steps, self._kept, specialize)

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        """Of the arguments."""
        return tuple(x.layout if isinstance(x, Value) else None for x in self.arguments)

    def _partitioned(
        self,
        steps: Sequence[Step],
        compiler: Compiler,
        kept: set[int],
        router: routing.Router | None,
    ) -> list[Step]:
        aliases = partitioning.Aliases(self.overlaps, self.is_whole)
        result: list[Step] = []
        for item in partitioning.find_partitions(steps, compiler, aliases, kept):
            if isinstance(item, Step):
                result.append(item)
            elif item.outputs:
                result += self._compiled(item, compiler, router)
        return result

    def _compiled(
        self, partition: partitioning.Partition, compiler: Compiler, router: routing.Router | None
    ) -> list[Step]:
        from device_sdk.compiler import compilation, constants  # which few eager programs need

        first, *others = nodes = partition.nodes
        wanted = {x.slot for x in partition.outputs.values()}
        if router:
            if isinstance(prepared := router.prepare(partition, compiler), list):
                return self._partitioned(prepared, compiler, wanted, router)
            partition = prepared
        if self.captured and not others and (steps := self.reselect(first)):
            return steps
        compiled = compilation.compile_partition(
            self.device, compiler, partition, self._constants, self.symbols
        )
        if isinstance(compiled, Step):
            fixed = (self._constants.get(x.slot) for x in partition.inputs.values())
            self._kept += [constants.constant_of(x) for x in fixed if x is not None]
            return [compiled]
        if not others:
            return self.reselect(first, refusal=compiled)
        smaller = compiler._replace(max_nodes=len(nodes) // 2)
        return self._partitioned(nodes, smaller, wanted, router)


def plan(
    op: OpDef, device: Device, operands: Sequence[Any], outs: Sequence[Array], keywords: Keywords
) -> Plan:
    """The program takes the operands and then `outs`. Without `outs` it returns the results."""
    arguments = (*operands, *outs)
    builder = Builder(device, arguments)
    for slot, out in enumerate(outs, len(operands)):
        for other, x in enumerate(arguments[:slot]):
            if isinstance(x, Array) and (overlap := out._relation(x)):
                if other >= len(operands):
                    raise InvalidArgumentError(f"{op.name}: its outputs overlap")
                builder.overlaps[slot, other] = overlap
    values = builder.arguments
    results = builder.emit(op, values[: len(operands)], keywords, values[len(operands) :])
    return builder.finish(() if outs else results)
