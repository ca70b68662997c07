"""Finds the steps for a call: a kernel or the compiler, else a decomposition, else the host.

Casts, and copies that adapt operands to a kernel, are steps of the same program, so that a cached
call is replayed from C however it was planned.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.compiler import host_steps, kernels, restoring
from device_sdk.compiler.kernels import Accepts
from device_sdk.compiler.steps import Claim, KernelCall, Keywords, Route, Selection, Step
from device_sdk.dtypes import DType
from device_sdk.errors import DTypeError, InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef, Operand, Signature, as_tuple
from device_sdk.ops.deviations import Deviations
from device_sdk.ops.values import IDENTICAL, OVERLAPPING, Scalar, Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.fallback import Fallback
from device_sdk.runtime.tables import Compiler, Kernel
from device_sdk.symbolic.integers import example, same

#: A Python number is a constant of the program, and None is an absent operand.
Argument: TypeAlias = Value | Scalar | complex | None
Outs: TypeAlias = Sequence[Value]
_COPY, _CAST = CATALOGUE["copy"], CATALOGUE["cast"]
_ANY_LAYOUT = Accepts.STRIDES | Accepts.NEGATIVE_STRIDES | Accepts.OFFSETS | Accepts.SCALARS


@functools.cache
def _parse_forced(variable: str) -> frozenset[str]:
    names = frozenset(n.removeprefix("dsdk.") for n in variable.lower().replace(",", " ").split())
    for name in names - CATALOGUE.keys():
        if "." not in name:  # a custom op may be that of another plugin
            hint = suggestion(name, CATALOGUE)
            raise InvalidArgumentError(f"DEVICE_SDK_FORCE_HOST: there is no op {name!r}. {hint}")
    return names


def forced_ops() -> frozenset[str]:
    return _parse_forced(os.environ.get("DEVICE_SDK_FORCE_HOST", ""))


class OpNamespace:
    """The ops as a decomposition calls them."""

    def __init__(self, selector: "Selector") -> None:
        self._selector = selector

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any, out: Value | None = None, **keywords: Any) -> Any:
            op = self._selector.op(name)
            results = self._selector.emit(op, operands, keywords, [out] if out else ())
            return results[0] if len(results) == 1 else tuple(results)

        return call


class Selector:
    """Turns ops into steps, and remembers the route that it selected for each."""

    #: Whether the caller's ops go to the device as they are, whatever it declares, to be judged.
    is_judged = False

    def __init__(
        self, device: Device, argument_count: int, *, compiler_first: bool = False
    ) -> None:
        self.device = device
        self.argument_count = argument_count
        self.compiler = device._plugin.compiler
        self.compiler_first = compiler_first
        self.forced = forced_ops()
        self.deviations = Deviations.of(device.info)
        self.is_judged |= device._is_under_test
        self.defers = False  # whether a claimed node that loses NaN is left for `restore`
        self._outer: KernelCall | None = None  # the caller's op that is being worked out
        self.overlaps: dict[tuple[int, int], int] = {}  # of an output's slot and an input's
        self.temporaries: list[int] = []
        self.scalars: list[tuple[int, DType, Any]] = []
        self.steps: list[Step] = []
        self.selections: list[Selection] = []  # of the caller's ops, not of their parts
        self.origin = ""  # which the caller sets
        self._last = -1
        self._current = -1  # the selection that is being worked out
        self._refusal = ""  # why the compiler, having claimed a node, did not compile it

    @property
    def route(self) -> Route:
        """Of the last op. The casts of its operands come before it, and a copy to `outs` after."""
        return self.selections[self._last].route if self.selections else "trivial"

    def op(self, name: str) -> OpDef:
        return self.device._plugin.op(name)

    def temporary(self, layout: Layout) -> Value:
        self.temporaries.append(layout.size * layout.dtype.itemsize)
        slot = self.argument_count + len(self.temporaries) - 1
        return Value(Layout(layout.dtype, layout.shape), slot)

    def is_whole(self, value: Value) -> bool:
        """Whether a value is all of a temporary, densely."""
        temporary = value.slot - self.argument_count
        dense = temporary >= 0 and value.layout.contiguous and same(value.offset, 0)
        return dense and same(self.temporaries[temporary], value.layout.high)

    def cell(self, scalar: Scalar, layout: Layout) -> Value:
        self.scalars.append((scalar.argument, layout.dtype, scalar.value))
        return Value(layout, cell=len(self.scalars) - 1)

    def copy(self, source: Value, target: Value | None = None) -> Value:
        target = target or self.temporary(source.layout)
        signature = Signature([source.layout], [target.layout])
        self.select(KernelCall(_COPY, signature, [source], [target]))
        return target

    def in_memory(self, scalar: Value) -> Value:
        """A host scalar as one element of device memory, broadcast."""
        return self.copy(scalar.viewed(Layout(scalar.dtype, ()))).broadcast_to(scalar.shape)

    # The caller's operands become a kernel's.

    def emit(
        self, op: OpDef, arguments: Sequence[Argument], keywords: Keywords, outs: Outs = ()
    ) -> list[Value]:
        """Adds one of the caller's ops. Without `outs` its results are new temporaries."""
        operands = [
            x if isinstance(x, Value | Scalar | None) else Scalar(x.__class__, -1, x)
            for x in arguments
        ]
        has_float64 = self.device.info.has_float64
        signature = op.signature([_described(x) for x in operands], keywords, has_float64)
        converted = [self._convert(x, signature, i) for i, x in enumerate(operands)]
        if any(new is not old for new, old in zip(converted, operands, strict=True)):
            return self.emit(op, converted, keywords, outs)

        inputs: list[Value | None] = [None] * len(op.inputs)
        for i, (x, view) in enumerate(zip(operands, signature.inputs, strict=False)):
            if x is not None and view is not None:
                inputs[i] = self.cell(x, view) if isinstance(x, Scalar) else x.viewed(view)
        if outs:
            check_outputs(op, signature, [(out.layout, out.constant) for out in outs])
        outputs = [self._output(layout, outs, i) for i, layout in enumerate(signature.outputs)]

        if op is _CAST and signature.inputs[0] and signature.inputs[0].dtype == outputs[0].dtype:
            op = _COPY
        self.select(KernelCall(op, signature, inputs, outputs))
        self._last = len(self.selections) - 1
        for output, out in zip(outputs, outs, strict=False):
            if output.slot != out.slot:
                self.copy(output.reshape(out.shape), out)
        shapes = signature.result_shapes
        return list(outs) or [x.reshape(s) for x, s in zip(outputs, shapes, strict=True)]

    def _convert(self, operand: Any, signature: Signature, position: int) -> Any:
        view = signature.inputs[position]
        if not isinstance(operand, Value) or view is None:
            return operand
        if operand.dtype != view.dtype:
            return self.emit(_CAST, [operand], {"dtype": view.dtype})[0]
        return self.copy(operand) if position in signature.dense else operand

    def _output(self, layout: Layout, outs: Sequence[Value], position: int) -> Value:
        view = views.reshape(outs[position].layout, layout.shape) if outs else None
        return outs[position].viewed(view) if view else self.temporary(layout)

    # A call becomes steps.

    def select(self, call: KernelCall) -> Route:
        if self._current >= 0:
            return self._select(call)[0]
        self._current, self._outer = len(self.selections), call
        self.selections.append(Selection(call, *self._select(call)))
        self._current = -1
        return self.selections[-1].route

    def reselect(self, claimed: Step, refusal: str = "") -> list[Step]:
        """Other steps for a claimed one: any after a `refusal`, else only those of a kernel."""
        outer, self.steps, self.origin = (self.steps, self.compiler), [], claimed.origin
        self.compiler, self._refusal, self._current = None, refusal, claimed.selection
        if refusal:
            route, reason = self._select(claimed.call)
            whole = self.selections[claimed.selection]
            if whole.call.op is claimed.op or route == "host":
                self.selections[claimed.selection] = Selection(whole.call, route, reason)
        else:
            self._by_plugin(claimed.call)
        steps, (self.steps, self.compiler) = self.steps, outer
        self._refusal, self._current = "", -1
        return [step._replace(restored=True) for step in steps] if claimed.restored else steps

    @contextlib.contextmanager
    def aside(self, origin: str, selection: int = -1) -> Iterator[list[Step]]:
        """Gathers the steps of the block apart from the program's, for the compiler if possible.

        They serve one of the caller's ops, or else count as further ones.
        """
        outer = self.steps, self.compiler_first, self.defers, self._last, self._current
        self._current = selection
        self.steps, self.compiler_first, self.defers, self.origin = [], True, False, origin
        yield self.steps
        self.steps, self.compiler_first, self.defers, self._last, self._current = outer

    def restore(self, claimed: Step) -> list[Step]:
        """Steps that give a claimed one's NaN and infinities too. Empty if the device has none."""
        with self.aside(claimed.origin, claimed.selection) as steps:
            self._restore(claimed.call)
        return steps

    def _restore(self, call: KernelCall) -> Route | None:
        """Adds a rewrite of a call that the device would get wrong, or else its decomposition."""
        start, first, op = len(self.steps), self.argument_count + len(self.temporaries), call.op
        route: Route = "decomposition"
        if rewrite := restoring.rewrite_of(self.deviations, call):
            declared, self.deviations = self.deviations, Deviations()
            results, route = rewrite(OpNamespace(self)), "adapted"
            self.deviations = declared
            self.steps[start:] = [step._replace(restored=True) for step in self.steps[start:]]
        elif op.decomposition is not None:
            results = op.decomposition(OpNamespace(self), *call.inputs, **call.signature.attributes)
        else:
            return None
        self._deliver(as_tuple(results), call, start, first)
        if self._missing(start):
            del self.steps[start:]
            return None
        return route

    def _kept_right(self, call: KernelCall, route: Route, start: int) -> tuple[Route, str]:
        """Replaces the steps from `start` on, if the plugin has taken a call that it may get wrong.

        Where nothing better is found they stay, and get a range check when the program is finished.
        """
        as_it_is = call is self._outer if self.is_judged else self.defers and route == "graph"
        if as_it_is or not any(restoring.losses(self.deviations, call)):
            return route, ""
        plain, self.steps[start:] = self.steps[start:], []
        reason = "it may lose a NaN or an infinity"
        if other := self._restore(call):
            return (other, reason) if other == "decomposition" else (route, "")
        if self.is_judged:  # nothing would check it, and the composite has declared nothing
            return self._on_host(call, reason), reason
        self.steps += plain
        return route, ""

    def _add(self, action: Any, call: KernelCall, **fields: Any) -> None:
        step = Step(action, call.inputs, call.outputs, call.op, call.signature.attributes, **fields)
        self.steps.append(step._replace(origin=self.origin, selection=self._current))

    def _candidates(self, op: OpDef) -> list[Kernel | Compiler]:
        own = self.device._plugin.kernels.get((op.qualified_name, op.version), [])
        if not (compiler := self.compiler):
            return [*own]
        if op is _COPY:
            compiler = compiler._replace(accepts=compiler.accepts | _ANY_LAYOUT, alignment=0)
        return [compiler, *own] if self.compiler_first else [*own, compiler]

    def _by_plugin(self, call: KernelCall) -> tuple[Route | None, list[str], list[Step]]:
        """The route if the plugin takes the call, its reasons, and steps that need the host."""
        start = len(self.steps)
        reasons = [self._refusal] if self._refusal else []
        through_host: list[Step] = []  # a kernel whose operands are adapted in host memory
        candidates = self._candidates(call.op)
        for candidate in candidates:
            reason = self._launch(candidate, call)
            if not reason and not self._missing(start):
                if isinstance(candidate, Compiler):
                    return "graph", [], []
                launches = sum(bool(step.outputs) for step in self.steps[start:])
                return "kernel" if launches <= 1 else "adapted", [], []
            # Where there are kernels too, the compiler's reason is mostly that it is not for this.
            has_kernels = any(name != "dsdk.copy" for name, _ in self.device._plugin.kernels)
            if reason and not (isinstance(candidate, Compiler) and has_kernels):
                reasons.append(reason)
            elif not reason and not through_host:
                reasons.append("its operands need copies that the device cannot make")
                through_host = self.steps[start:]
            del self.steps[start:]
        return None, reasons, through_host

    def _select(self, call: KernelCall) -> tuple[Route, str]:
        op = call.op
        if not (op.side_effects or any(output.layout.size for output in call.outputs)):
            return "trivial", ""
        if op.name in self.forced:
            reason = "DEVICE_SDK_FORCE_HOST names it"
            return self._on_host(call, reason, forced=True), reason
        start = len(self.steps)
        route, reasons, through_host = self._by_plugin(call)
        if route:
            return self._kept_right(call, route, start) if self.deviations else (route, "")
        if self._from_empty(call):
            return "trivial", ""
        reason = "; ".join(dict.fromkeys(reasons))
        missing: tuple[str, ...] = ()
        if op.decomposition is not None:
            start, first = len(self.steps), self.argument_count + len(self.temporaries)
            results = op.decomposition(OpNamespace(self), *call.inputs, **call.signature.attributes)
            self._deliver(as_tuple(results), call, start, first)
            if not (missing := self._missing(start)):
                return "decomposition", reason
            reason = reason or f"its decomposition needs {', '.join(missing)}"
            del self.steps[start:]
        if through_host:
            self.steps += through_host
            return "adapted", "its operands are adapted in host memory"
        return self._on_host(call, reason, missing=missing), reason

    def _missing(self, start: int) -> tuple[str, ...]:
        """What the plugin lacks for the steps from `start` on: ops, or calls that it declined."""
        names: list[str] = []
        for fallback in (step.fallback for step in self.steps[start:]):
            if fallback and not fallback.forced:
                names += fallback.missing or [fallback.call if fallback.reason else fallback.op]
        return tuple(dict.fromkeys(names))

    def _deliver(self, results: Sequence[Value], call: KernelCall, start: int, first: int) -> None:
        """Puts a decomposition's results into the outputs, by renaming where that is enough."""
        read = {x.slot for x in call.inputs if x}
        slots: dict[int, int] = {}
        for result, output in zip(results, call.outputs, strict=True):
            made_here = result.slot >= first and result.slot not in slots and self.is_whole(result)
            free = self.is_whole(output) and output.slot not in read
            if made_here and free and result.layout == output.layout:
                slots[result.slot] = output.slot
            else:
                self.copy(result, output)
        self.steps[start:] = [step.renamed(slots) for step in self.steps[start:]]

    def _launch(self, kernel: Kernel | Compiler, call: KernelCall) -> str:
        """Adds the steps that run one kernel, or returns the reason why it cannot."""
        op = call.op
        if not kernel.accepts & Accepts.EMPTY and any(x and not x.layout.size for x in call.inputs):
            return "it accepts no empty operand"
        adaptable = op is not _COPY  # a copy cannot be adapted by copying
        inputs = []
        for spec, value in zip(op.inputs, call.inputs, strict=True):
            if value and value.is_scalar and not (spec.scalar and kernel.accepts & Accepts.SCALARS):
                if not adaptable and value.layout.size == 1:
                    return "it accepts no host scalar"
                spread = kernel.accepts & Accepts.STRIDES or not adaptable
                value = self.in_memory(value) if spread else self.copy(value)
            if value and not value.is_scalar and not kernels.takes_as_it_is(kernel, value):
                if not adaptable:
                    return "it does not accept the source's strides or offset"
                value = self.copy(value)
            inputs.append(value)
        if not adaptable and not kernels.takes_as_it_is(kernel, call.outputs[0]):
            return "it does not accept the target's strides or offset"
        outputs = [
            x if self._can_write(kernel, op, x, inputs) else self.temporary(x.layout)
            for x in call.outputs
        ]

        adapted = call._replace(inputs=inputs, outputs=outputs)
        action: Any
        if isinstance(kernel, Compiler):
            group = kernels.claim(self.device, adapted)
            action = group if isinstance(group, str) else Claim(group)
        else:
            action = kernels.prepare(self.device, kernel, adapted)
        if isinstance(action, str):
            return action
        for spec, value in zip(op.inputs, inputs, strict=True):
            if spec.indexes and not kernel.accepts & Accepts.BAD_INDICES:
                check = host_steps.CheckIndices(op, call.signature.indexed_extent)
                self.steps.append(Step(check, [value], origin=self.origin, selection=self._current))
        self._add(action, adapted, is_launch=True)
        for written, wanted in zip(outputs, call.outputs, strict=True):
            if written is not wanted:
                self.copy(written, wanted)
        return ""

    def _overlap(self, output: Value, value: Value) -> int:
        if output.slot != value.slot:
            return self.overlaps.get((output.slot, value.slot), 0)
        if value.shows(output):
            return IDENTICAL
        first, second = sorted((output, value), key=lambda x: example(x.offset + x.layout.low))
        return OVERLAPPING * (first.offset + first.layout.high > second.offset + second.layout.low)

    def _can_write(
        self, kernel: Kernel | Compiler, op: OpDef, output: Value, inputs: Sequence[Value | None]
    ) -> bool:
        for spec, value in zip(op.inputs, inputs, strict=True):
            if value and (overlap := self._overlap(output, value)):
                allowed = spec.in_place and kernel.accepts & Accepts.ALIASING
                if not (overlap == IDENTICAL and value.shows(output) and allowed):
                    return False
        return kernels.takes_as_it_is(kernel, output)

    def _from_empty(self, call: KernelCall) -> bool:
        """Plans a call whose result follows from the emptiness of its operands, if it is one."""
        tensors = [x for x in call.inputs if x]
        if all(x.layout.size for x in tensors) or call.op.kind == "custom":
            return False
        if not any(x.layout.size for x in tensors):  # a sum, or a matrix product, of nothing
            arrays = [x and np.empty(x.layout.example.shape, x.dtype) for x in call.inputs]
            results = call.op.compute(arrays, call.signature.attributes)
            for result, output in zip(results, call.outputs, strict=True):
                if result.size:
                    fill = Layout(output.dtype, output.shape, (0,) * len(output.shape))
                    self.copy(self.cell(Scalar(float, -1, result.flat[0].item()), fill), output)
            return True
        if call.op.decomposition is None:  # a scatter of nothing
            self.copy(tensors[0], call.outputs[0])
        return call.op.decomposition is None

    def _on_host(
        self, call: KernelCall, reason: str, *, forced: bool = False, missing: tuple[str, ...] = ()
    ) -> Route:
        op, signature, inputs, _ = call
        description = op.describe([x and x.layout for x in inputs])
        fallback = Fallback(op.name, description, reason, forced, missing)
        by_bytes = op is _COPY and not forced
        direct = by_bytes and self._is_memory_operation(call)
        kind = host_steps.ByteCopy if by_bytes else host_steps.Reference
        self._add(kind(op, signature, fallback), call, fallback=None if direct else fallback)
        return "trivial" if direct else "host"

    def _is_memory_operation(self, call: KernelCall) -> bool:
        (source,), (target,) = call.inputs, call.outputs
        if not source or not target.layout.contiguous:
            return False
        if source.is_scalar:
            return target.layout.size == 1
        apart = not self._overlap(target, source)
        return source.layout.contiguous and apart and "copy" in self.device._plugin.features


def _described(operand: Value | Scalar | None) -> Operand:
    return operand.kind if isinstance(operand, Scalar) else operand and operand.layout


def check_outputs(op: OpDef, signature: Signature, outs: Sequence[tuple[Layout, bool]]) -> None:
    """Raises unless the results can be written to `outs`: layouts, and whether each is frozen."""
    shapes = signature.result_shapes
    if len(outs) != len(shapes):
        raise InvalidArgumentError(f"{op.name} has {len(shapes)} outputs, not {len(outs)}")
    for (out, constant), layout, shape in zip(outs, signature.outputs, shapes, strict=True):
        if (out.dtype, out.shape) != (layout.dtype, shape):
            result, target = views.describe(Layout(layout.dtype, shape)), views.describe(out)
            kind = DTypeError if out.shape == shape else InvalidArgumentError
            raise kind(f"{op.name}: the result is {result}, and cannot be written to {target}")
        if constant:
            raise InvalidArgumentError(f"{op.name}: cannot write to a constant tensor")
        if views.may_overlap_itself(out):
            raise InvalidArgumentError(f"{op.name}: cannot write to a view that repeats elements")
