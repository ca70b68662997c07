"""Plans one call of an op as a program: a kernel, else a decomposition, else the host.

Casts, and copies that adapt operands to a kernel, are steps of the same program, so that a cached
call is replayed from C however it was planned.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Array, Executable, Layout, Program
from device_sdk.dtypes import DType
from device_sdk.errors import DTypeError, InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef, Operand, Signature
from device_sdk.runtime import host_steps, kernels, validation
from device_sdk.runtime.device import Device
from device_sdk.runtime.fallback import Fallback
from device_sdk.runtime.kernels import Accepts
from device_sdk.runtime.plugin import Kernel
from device_sdk.runtime.values import Scalar, Value

#: "trivial": the result follows from empty operands, or is a plain copy of memory.
Route = Literal["kernel", "adapted", "decomposition", "trivial", "host"]
_COPY, _CAST = CATALOGUE["copy"], CATALOGUE["cast"]
_IDENTICAL = 1


@dataclass(frozen=True)
class Plan:
    program: Program
    route: Route
    fallbacks: tuple[Fallback, ...]


class _Step(NamedTuple):
    action: Executable | Callable[..., None]
    values: Sequence[Value | None]
    fallback: Fallback | None = None


class _Call(NamedTuple):
    """An op with the operands that its kernel would get."""

    op: OpDef
    signature: Signature
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


@functools.cache
def _parse_forced(variable: str) -> frozenset[str]:
    names = frozenset(n.removeprefix("dsdk.") for n in variable.lower().replace(",", " ").split())
    for name in names - CATALOGUE.keys():
        hint = suggestion(name, CATALOGUE)
        raise InvalidArgumentError(f"DEVICE_SDK_FORCE_HOST: there is no op {name!r}. {hint}")
    return names


class _Parts:
    """The ops as a decomposition calls them."""

    def __init__(self, builder: "_Builder") -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any, **keywords: Any) -> Any:
            given = [x if isinstance(x, Value | None) else Scalar(type(x), -1, x) for x in operands]
            results = self._builder.emit(CATALOGUE[name], given, keywords)[0]
            return results[0] if len(results) == 1 else tuple(results)

        return call


class _Builder:
    def __init__(self, device: Device, argument_count: int) -> None:
        self.device = device
        self.argument_count = argument_count
        self.forced = _parse_forced(os.environ.get("DEVICE_SDK_FORCE_HOST", ""))
        self.validate = validation.is_enabled()
        self.overlaps: dict[tuple[int, int], int] = {}  # of an output's slot and an input's
        self.temporaries: list[int] = []
        self.scalars: list[tuple[int, DType, Any]] = []
        self.steps: list[_Step] = []

    def temporary(self, layout: Layout) -> Value:
        self.temporaries.append(layout.size * layout.dtype.itemsize)
        slot = self.argument_count + len(self.temporaries) - 1
        return Value(Layout(layout.dtype, layout.shape), slot)

    def cell(self, scalar: Scalar, layout: Layout) -> Value:
        self.scalars.append((scalar.argument, layout.dtype, scalar.value))
        return Value(layout, cell=len(self.scalars) - 1)

    def copy(self, source: Value, target: Value | None = None) -> Value:
        target = target or self.temporary(source.layout)
        signature = Signature([source.layout], [target.layout])
        self.place(_Call(_COPY, signature, [source], [target]))
        return target

    def in_memory(self, scalar: Value) -> Value:
        """A host scalar as one element of device memory, broadcast."""
        return self.copy(scalar.viewed(Layout(scalar.dtype, ()))).broadcast_to(scalar.shape)

    # The caller's operands become a kernel's.

    def emit(
        self, op: OpDef, operands: Sequence[Value | Scalar | None], keywords: Mapping[str, Any],
        outs: Sequence[Value] = (),
    ) -> tuple[list[Value], Route]:  # fmt: skip
        signature = op.signature([_described(x) for x in operands], keywords)
        converted = [self._convert(x, signature, i) for i, x in enumerate(operands)]
        if converted != list(operands):
            return self.emit(op, converted, keywords, outs)

        inputs: list[Value | None] = [None] * len(op.inputs)
        for i, (x, view) in enumerate(zip(operands, signature.inputs, strict=False)):
            if x is not None and view is not None:
                inputs[i] = self.cell(x, view) if isinstance(x, Scalar) else x.viewed(view)
        shapes = [layout.shape for layout in signature.outputs]
        if signature.result_shape is not None:
            shapes[0] = signature.result_shape
        if outs:
            _check_outputs(op, signature, shapes, outs)
        outputs = [self._output(layout, outs, i) for i, layout in enumerate(signature.outputs)]

        if op is _CAST and signature.inputs[0] and signature.inputs[0].dtype == outputs[0].dtype:
            op = _COPY
        route = self.place(_Call(op, signature, inputs, outputs))
        for output, out in zip(outputs, outs, strict=False):
            if output.slot != out.slot:
                self.copy(output.reshape(out.shape), out)
        return list(outs) or [x.reshape(s) for x, s in zip(outputs, shapes, strict=True)], route

    def _convert(self, operand: Any, signature: Signature, position: int) -> Any:
        view = signature.inputs[position]
        if not isinstance(operand, Value) or view is None:
            return operand
        if operand.dtype != view.dtype:
            return self.emit(_CAST, [operand], {"dtype": view.dtype})[0][0]
        return self.copy(operand) if position in signature.dense else operand

    def _output(self, layout: Layout, outs: Sequence[Value], position: int) -> Value:
        view = views.reshape(outs[position].layout, layout.shape) if outs else None
        return outs[position].viewed(view) if view else self.temporary(layout)

    # A call becomes steps.

    def place(self, call: _Call) -> Route:
        op = call.op
        if not any(output.layout.size for output in call.outputs):
            return "trivial"
        if op.name in self.forced:
            return self._on_host(call, "DEVICE_SDK_FORCE_HOST names it", forced=True)

        start = len(self.steps)
        reasons: list[str] = []
        through_host: list[_Step] = []  # a kernel whose operands are adapted in host memory
        for kernel in self.device._plugin.kernels.get((op.qualified_name, op.version), ()):
            reason = self._launch(kernel, call)
            if not reason and not self._missing(start):
                launches = sum(len(step.values) > 1 for step in self.steps[start:])
                return "kernel" if launches <= 1 else "adapted"
            if reason:
                reasons.append(reason)
            elif not through_host:
                through_host = self.steps[start:]
            del self.steps[start:]

        if self._from_empty(call):
            return "trivial"
        missing: tuple[str, ...] = ()
        if op.decomposition is not None:
            results = op.decomposition(_Parts(self), *call.inputs, **call.signature.attributes)
            self._deliver(results if isinstance(results, tuple) else (results,), call, start)
            if not (missing := self._missing(start)):
                return "decomposition"
            reasons = reasons or [f"its decomposition needs {', '.join(missing)}"]
            del self.steps[start:]
        if through_host:
            self.steps += through_host
            return "adapted"
        return self._on_host(call, "; ".join(dict.fromkeys(reasons)), missing=missing)

    def _missing(self, start: int) -> tuple[str, ...]:
        """What the plugin lacks for the steps from `start` on: ops, or calls that it declined."""
        names: list[str] = []
        for fallback in (step.fallback for step in self.steps[start:]):
            if fallback and not fallback.forced:
                names += fallback.missing or [fallback.call if fallback.reason else fallback.op]
        return tuple(dict.fromkeys(names))

    def _deliver(self, results: Sequence[Value], call: _Call, start: int) -> None:
        """Puts a decomposition's results into the outputs, by renaming where that is enough."""
        for result, output in zip(results, call.outputs, strict=True):
            whole = result.layout == output.layout and not result.alignment
            made_here = result.slot > output.slot >= self.argument_count and not result.is_scalar
            if not (whole and made_here and self._holds_only(result)):
                self.copy(result, output)
                continue
            for index, step in enumerate(self.steps[start:], start):
                renamed = [
                    Value(v.layout, output.slot, offset=v.offset)
                    if v and v.slot == result.slot
                    else v
                    for v in step.values
                ]
                self.steps[index] = step._replace(values=renamed)

    def _holds_only(self, value: Value) -> bool:
        return self.temporaries[value.slot - self.argument_count] == value.layout.high

    def _launch(self, kernel: Kernel, call: _Call) -> str:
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

        attributes = call.signature.attributes
        executable = kernels.prepare(self.device, kernel, op, inputs, outputs, attributes)
        if isinstance(executable, str):
            return executable
        for spec, value in zip(op.inputs, inputs, strict=True):
            if spec.indexes and not kernel.accepts & Accepts.BAD_INDICES:
                check = host_steps.CheckIndices(op, call.signature.indexed_extent)
                self.steps.append(_Step(check, [value]))
        values = [*inputs, *outputs]
        action = validation.guarded(op, executable, values) if self.validate else executable
        self.steps.append(_Step(action, values))
        for written, wanted in zip(outputs, call.outputs, strict=True):
            if written is not wanted:
                self.copy(written, wanted)
        return ""

    def _can_write(
        self, kernel: Kernel, op: OpDef, output: Value, inputs: Sequence[Value | None]
    ) -> bool:
        for spec, value in zip(op.inputs, inputs, strict=True):
            if value and (overlap := self.overlaps.get((output.slot, value.slot))):
                same = (value.layout, value.offset) == (output.layout, output.offset)
                allowed = spec.in_place and kernel.accepts & Accepts.ALIASING
                if not (overlap == _IDENTICAL and same and allowed):
                    return False
        return kernels.takes_as_it_is(kernel, output)

    def _from_empty(self, call: _Call) -> bool:
        """Plans a call whose result follows from the emptiness of its operands, if it is one."""
        tensors = [x for x in call.inputs if x]
        if all(x.layout.size for x in tensors):
            return False
        if not any(x.layout.size for x in tensors):  # a sum, or a matrix product, of nothing
            arrays = [x and np.empty(x.shape, x.dtype) for x in call.inputs]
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
        self, call: _Call, reason: str, *, forced: bool = False, missing: tuple[str, ...] = ()
    ) -> Route:
        op, signature, inputs, outputs = call
        description = op.describe([x and x.layout for x in inputs])
        fallback = Fallback(op.name, description, reason, forced, missing)
        if op is _COPY and not forced:
            direct = self._is_memory_operation(call)
            copy = host_steps.ByteCopy(op, signature, fallback)
            self.steps.append(_Step(copy, [*inputs, *outputs], None if direct else fallback))
            return "trivial" if direct else "host"
        reference = host_steps.Reference(op, signature, fallback)
        self.steps.append(_Step(reference, [*inputs, *outputs], fallback))
        return "host"

    def _is_memory_operation(self, call: _Call) -> bool:
        (source,), (target,) = call.inputs, call.outputs
        if not source or not target.layout.contiguous:
            return False
        if source.is_scalar:
            return target.layout.size == 1
        apart = not self.overlaps.get((target.slot, source.slot))
        return source.layout.contiguous and apart and "copy" in self.device._plugin.features


class _PartsRecorder(_Builder):
    def __init__(self, argument_count: int) -> None:
        super().__init__(cast(Device, None), argument_count)
        self.primitives: set[str] = set()

    def place(self, call: _Call) -> Route:
        if call.op.decomposition is None:
            self.primitives.add(call.op.name)
        else:
            call.op.decomposition(_Parts(self), *call.inputs, **call.signature.attributes)
        return "decomposition"


def primitives_of(op: OpDef, operands: Sequence[Any], keywords: Mapping[str, Any]) -> set[str]:
    """The primitives that a call on these NumPy arrays decomposes into."""
    recorder = _PartsRecorder(len(operands))
    values = [
        x if x is None else Value(Layout(x.dtype, x.shape), i) for i, x in enumerate(operands)
    ]
    recorder.emit(op, values, keywords)
    return recorder.primitives


def _described(operand: Value | Scalar | None) -> Operand:
    return operand.kind if isinstance(operand, Scalar) else operand and operand.layout


def _check_outputs(
    op: OpDef, signature: Signature, shapes: Sequence[dtypes.Shape], outs: Sequence[Value]
) -> None:
    if len(outs) != len(shapes):
        raise InvalidArgumentError(f"{op.name} has {len(shapes)} outputs, not {len(outs)}")
    for out, layout, shape in zip(outs, signature.outputs, shapes, strict=True):
        if (out.dtype, out.shape) != (layout.dtype, shape):
            result, target = views.describe(Layout(layout.dtype, shape)), views.describe(out.layout)
            kind = DTypeError if out.shape == shape else InvalidArgumentError
            raise kind(f"{op.name}: the result is {result}, and cannot be written to {target}")
        if out.constant:
            raise InvalidArgumentError(f"{op.name}: cannot write to a constant tensor")
        if views.may_overlap_itself(out.layout):
            raise InvalidArgumentError(f"{op.name}: cannot write to a view that repeats elements")


def _argument(position: int, operand: Any) -> Any:
    if isinstance(operand, Array):
        return Value(operand._layout, position, -1, 0, operand._alignment, operand._constant)
    return None if operand is None else Scalar(type(operand), position)


def plan(
    op: OpDef, device: Device, operands: Sequence[Any], outs: Sequence[Array],
    keywords: Mapping[str, Any],
) -> Plan:  # fmt: skip
    """The program takes the operands and then `outs`. Without `outs` it returns the results."""
    arguments = (*operands, *outs)
    builder = _Builder(device, len(arguments))
    for slot, out in enumerate(outs, len(operands)):
        for other, x in enumerate(arguments[:slot]):
            if isinstance(x, Array) and (overlap := out._relation(x)):
                if other >= len(operands):
                    raise InvalidArgumentError(f"{op.name}: its outputs overlap")
                builder.overlaps[slot, other] = overlap
    values = [_argument(position, x) for position, x in enumerate(arguments)]
    results, route = builder.emit(op, values[: len(operands)], keywords, values[len(operands) :])
    program = Program(
        len(arguments),
        tuple(builder.temporaries),
        tuple(builder.scalars),
        tuple((s.action, tuple(v and v.place() for v in s.values)) for s in builder.steps),
        () if outs else tuple(result.place() for result in results),
    )
    return Plan(program, route, tuple(step.fallback for step in builder.steps if step.fallback))
