"""What a program is made of while it is being planned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from device_sdk._native import Executable, Program
from device_sdk.ops.definition import AttributeValue, OpDef, Signature
from device_sdk.ops.values import Value
from device_sdk.runtime.fallback import Fallback
from device_sdk.symbolic.recipes import Deferred

#: "adapted": a kernel, with copies around it. "graph": the plugin's compiler claimed it.
#: "trivial": the result follows from empty operands, or is a plain copy of memory.
Route: TypeAlias = Literal["kernel", "adapted", "graph", "decomposition", "trivial", "host"]
Keywords: TypeAlias = Mapping[str, Any]


class KernelCall(NamedTuple):
    """An op with the operands that its kernel would get."""

    op: OpDef
    signature: Signature
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


class Claim(NamedTuple):
    """The action of a step that the compiler wants, and that has no partition yet."""

    group: int


class Step(NamedTuple):
    """A launch, or a Python function that is called with the inputs and then the outputs.

    The function may return how many of the following steps are to be skipped. With symbolic
    extents, the executable is made for each set of their values.
    """

    action: Executable | Deferred | Claim | Callable[..., Any]
    inputs: Sequence[Value | None]
    outputs: Sequence[Value] = ()
    op: OpDef | None = None  # None for a check, and for a compiled partition
    attributes: Mapping[str, AttributeValue] = {}
    origin: str = ""  # the node or the source line that it comes from
    selection: int = -1  # the position of the caller's op that it serves
    is_launch: bool = False  # whether the plugin does it, whatever has since been put around that
    fallback: Fallback | None = None
    nodes: tuple["Step", ...] = ()  # of a compiled partition; their slots are numbered as before
    restored: bool = False  # whether later steps put back the NaN and infinities that it loses
    is_barrier: bool = False  # no other step may pass it

    @property
    def values(self) -> tuple[Value | None, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def name(self) -> str:
        """`add`, or `graph(multiply, add)`."""
        if self.op:
            return self.op.name
        names = list(dict.fromkeys(node.name for node in self.nodes))
        return f"graph({', '.join(names[:6])}{', ...' * (len(names) > 6)})" if names else ""

    @property
    def call(self) -> KernelCall:
        assert self.op is not None
        inputs, outputs = [x and x.layout for x in self.inputs], [x.layout for x in self.outputs]
        signature = Signature(inputs, outputs, self.attributes)
        return KernelCall(self.op, signature, self.inputs, self.outputs)

    def renamed(self, slots: Mapping[int, int]) -> "Step":
        def moved(x: Value) -> Value:
            return Value(x.layout, slots[x.slot], offset=x.offset) if x.slot in slots else x

        inputs = [x and moved(x) for x in self.inputs]
        return self._replace(inputs=inputs, outputs=[moved(x) for x in self.outputs])


class Selection(NamedTuple):
    """How one of the caller's ops is run."""

    call: KernelCall
    route: Route
    reason: str  # why the plugin did not take it as it is; empty if it has no such kernel


@dataclass(frozen=True)
class Plan:
    program: Program  # for the examples, if there are symbols
    route: Route  # of the last op
    steps: Sequence[Step] = field(repr=False)
    kept: object = field(default=None, repr=False)  # constants that compiled partitions rely on
    #: With symbols: the program for their values and the layouts of its arguments, or None.
    specialize: Callable[[tuple[int, ...]], Any] | None = None

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(step.fallback for step in self.steps if step.fallback)
