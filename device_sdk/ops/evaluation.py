"""Runs decompositions outside a plan: for their types alone, in double precision, or on arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Array, Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef, Operand, Signature, as_tuple
from device_sdk.ops.indexing import check_indices
from device_sdk.ops.values import Value
from device_sdk.ops.windows import reshaped


def _described(x: Any) -> Operand:
    """Whatever stands for a number in a trace has that number's class."""
    return x.layout if isinstance(x, Value) else x if x is None else x.__class__


class Types:
    """The `o` of a decomposition. It applies the ops' rules, and computes nothing."""

    _has_float64 = True

    def __init__(self, custom: Mapping[str, OpDef]) -> None:
        self._custom = custom

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = self._custom.get(name) or CATALOGUE[name]
        return lambda *operands, **keywords: self._call(op, operands, keywords)

    def copy(self, *operands: Any, out: Value | None = None, **keywords: Any) -> Value:
        result: Value = self._call(CATALOGUE["copy"], operands, keywords)
        if out is not None:
            self._store(result, out)
        return out or result

    def _store(self, value: Value, out: Value) -> None:
        """Types have no elements to write."""

    def _call(self, op: OpDef, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        signature = op.signature([*map(_described, operands)], keywords, self._has_float64)
        converted = [self._converted(x, signature, i) for i, x in enumerate(operands)]
        if any(new is not old for new, old in zip(converted, operands, strict=True)):
            return self._call(op, converted, keywords)
        inputs: list[Value | None] = [None] * len(op.inputs)
        for i, (x, view) in enumerate(zip(operands, signature.inputs, strict=False)):
            if view is not None:
                value = x if isinstance(x, Value) else self._number(x, view.dtype)
                inputs[i] = value.viewed(view)
        results = self._apply(op, signature, inputs)
        if signature.result_shape is not None:
            results[0] = results[0].reshape(signature.result_shape)
        return results[0] if len(results) == 1 else tuple(results)

    def _converted(self, operand: Any, signature: Signature, position: int) -> Any:
        view = signature.inputs[position]
        if not isinstance(operand, Value) or view is None:
            return operand
        if operand.dtype != view.dtype:
            return self.cast(operand, dtype=view.dtype)
        return self.copy(operand) if position in signature.dense else operand

    def _number(self, number: Any, dtype: DType) -> Value:
        return Value(Layout(dtype, ()))

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        return [Value(layout) for layout in signature.outputs]


class _Primitives(Types):
    """Follows decompositions to the end, and notes the ops that have none."""

    def __init__(self) -> None:
        super().__init__({})
        self.names: set[str] = set()

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        if op.decomposition is None:
            self.names.add(op.name)
        else:
            op.decomposition(self, *inputs, **signature.attributes)
        return super()._apply(op, signature, inputs)


def primitives_of(op: OpDef, operands: Sequence[Any], keywords: Mapping[str, Any]) -> set[str]:
    """The primitives that a call on these NumPy arrays decomposes into."""
    o = _Primitives()
    o._call(op, [x if x is None else Value(Layout(x.dtype, x.shape)) for x in operands], keywords)
    return o.names


class Numbers(Types):
    """Computes with the ops' references. A value's dtype is nominal: floats are held as doubles.

    A slot holds a stack of arrays. Here that is one, and a subclass may keep more beside it.
    """

    def __init__(self, custom: Mapping[str, OpDef]) -> None:
        super().__init__(custom)
        self._slots: list[HostArray] = []

    def hold(self, dtype: DType, *stack: HostArray) -> Value:
        stored = dtypes.widen(np.empty(0, dtype)).dtype
        self._slots.append(np.array([dtypes.convert(np.asarray(x), stored) for x in stack]))
        return Value(Layout(dtype, stack[0].shape), len(self._slots) - 1)

    def stack_of(self, value: Value) -> list[HostArray]:
        stack, layout = self._slots[value.slot], value.layout
        stored = Layout(stack.dtype, layout.shape, layout.strides)
        offset = value.offset // layout.dtype.itemsize * stack.dtype.itemsize
        return [views.host_view(stack[i : i + 1], stored, offset) for i in range(len(stack))]

    def _store(self, value: Value, out: Value) -> None:
        for source, target in zip(self.stack_of(value), self.stack_of(out), strict=True):
            target[...] = source

    def _number(self, number: Any, dtype: DType) -> Value:
        return self.hold(dtype, np.asarray(number))

    def _exact(
        self, op: OpDef, signature: Signature, inputs: Sequence[HostArray | None]
    ) -> list[HostArray]:
        for spec, x in zip(op.inputs, inputs, strict=True):
            if spec.indexes and x is not None:
                check_indices(x, signature.indexed_extent)
        results = op.compute(inputs, signature.attributes)
        # A cast is there for its rounding, and integers wrap.
        return [
            dtypes.widen(dtypes.convert(x, out.dtype))
            if op.name == "cast" or out.dtype in dtypes.BITS
            else x
            for x, out in zip(results, signature.outputs, strict=True)
        ]

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        results = self._exact(op, signature, [x and self.stack_of(x)[0] for x in inputs])
        return [self.hold(o.dtype, x) for o, x in zip(signature.outputs, results, strict=True)]


class _Arrays(Types):
    """A slot holds an array, and each step is a call of a framework's op."""

    def __init__(self, device: Any, run: Callable[..., Any]) -> None:
        self._device, self._run, self._has_float64 = device, run, device.info.has_float64
        self._slots: list[Array] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._step, name)

    def copy(self, *operands: Any, out: Value | None = None, **keywords: Any) -> Any:
        return self._step("copy", *operands, out=self.array_of(out), **keywords)

    def _step(self, name: str, /, *operands: Any, **keywords: Any) -> Any:
        result = self._run(name, *map(self.array_of, operands), device=self._device, **keywords)
        return tuple(map(self.hold, result)) if isinstance(result, tuple) else self.hold(result)

    def hold(self, x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        self._slots.append(x)
        return Value(x._layout, len(self._slots) - 1)

    def array_of(self, x: Any) -> Any:
        return self._slots[x.slot]._view(x.layout, x.offset) if isinstance(x, Value) else x

    def _number(self, number: Any, dtype: DType) -> Any:
        return self.copy(number, dtype=dtype)

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        assert op.decomposition is not None
        results = as_tuple(op.decomposition(self, *inputs, **signature.attributes))
        return [*map(functools.partial(reshaped, self), results, signature.result_shapes)]


def decompose(
    op: OpDef, operands: Sequence[Any], keywords: Mapping[str, Any], run: Callable[..., Any]
) -> list[Any]:
    """The results of a call on arrays, by its decomposition.

    `run(name, *operands, **keywords)` calls each step's op, so a framework sees them all.
    """
    o = _Arrays(next(x.device for x in operands if isinstance(x, Array)), run)
    results = o._call(op, [*map(o.hold, operands)], keywords)
    return [*map(o.array_of, as_tuple(results))]
