"""Runs decompositions on the host: for their results' types alone, or in double precision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.ops.indexing import check_indices
from device_sdk.ops.values import Value


class Types:
    """The `o` of a decomposition. It applies the ops' rules, and computes nothing."""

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
        described = [x.layout if isinstance(x, Value) else x if x is None else type(x)
                     for x in operands]  # fmt: skip
        signature = op.signature(described, keywords)
        converted = [self._converted(x, signature, i) for i, x in enumerate(operands)]
        if any(new is not old for new, old in zip(converted, operands, strict=True)):
            return self._call(op, converted, keywords)
        inputs: list[Value | None] = [None] * len(op.inputs)
        for i, (x, view) in enumerate(zip(operands, signature.inputs, strict=False)):
            if view is not None:
                inputs[i] = (x if isinstance(x, Value) else self._number(x, view.dtype)).viewed(
                    view
                )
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
