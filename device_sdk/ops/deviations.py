"""The results that a device declares it may get wrong.

The suite excuses exactly the elements that `covered` marks, and the host trusts the device with all
the others. So the two cannot disagree about what a declaration means.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.bounds import MOVED
from device_sdk.ops.definition import Maybe, OpDef

Attributes = Mapping[str, Any]
LOWEST, HIGHEST = -(2**31), 2**31 - 1
NARROWS_INT64 = "narrows_int64"


def is_long(dtype: DType) -> bool:
    """Whether it is int64 or uint64."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def entry(field: str, op: str) -> str:
    """How reports name one op of a declared list."""
    return f"{field}: {op}"


def names_of(op: OpDef, attributes: Attributes) -> tuple[str, ...]:
    """The names that stand for a call in a list: that of a fused activation, and the op's own."""
    activation = attributes.get("activation", "none")
    return (op.name,) if activation == "none" else (activation, op.name)


class Deviations(NamedTuple):
    """The fields of `DeviceInfo` of these names."""

    narrows_int64: bool = False
    drops_nan: tuple[str, ...] = ()
    drops_infinity: tuple[str, ...] = ()

    @classmethod
    def of(cls, info: Any) -> "Deviations":
        return cls(info.narrows_int64, info.drops_nan, info.drops_infinity)

    def __bool__(self) -> bool:
        return any(self)

    def narrows(self, kinds: Iterable[DType]) -> bool:
        """Whether that concerns a call with these dtypes."""
        return self.narrows_int64 and any(map(is_long, kinds))

    def drops(self, op: OpDef, attributes: Attributes) -> tuple[bool, bool]:
        """Whether a call on floats may lose a NaN, and whether an infinity."""
        names = set(names_of(op, attributes))
        return not names.isdisjoint(self.drops_nan), not names.isdisjoint(self.drops_infinity)

    def covered(
        self,
        op: OpDef,
        attributes: Attributes,
        inputs: Sequence[Maybe],
        exact: HostArray,
        dtype: DType,
    ) -> dict[str, HostArray]:
        """For each declaration that concerns the call, the elements that may have any value.

        `exact` is the reference's result for one output, whose dtype is `dtype`.
        """
        masks = {}
        given = [x for x in inputs if x is not None]
        with np.errstate(all="ignore"):
            if self.narrows([dtype, *(x.dtype for x in given)]):
                masks[NARROWS_INT64] = _narrowed(op, attributes, inputs, exact, dtype)
            for field, test in (("drops_nan", np.isnan), ("drops_infinity", np.isinf)):
                for name in names_of(op, attributes):
                    if name in getattr(self, field):
                        masks[entry(field, name)] = _dropped(op, attributes, given, exact, test)
        return {name: np.broadcast_to(mask, exact.shape) for name, mask in masks.items()}


def _either(masks: Iterable[Any]) -> Any:
    return functools.reduce(np.logical_or, masks, np.False_)


def _reached(op: OpDef, attributes: Attributes, marks: Sequence[HostArray]) -> Any:
    """The elements of a result that depend on the marked elements of the operands."""
    if op.elementwise:
        return _either(marks)
    if op.name == "max_pool2d_grad":
        return marks[0].any((2, 3), keepdims=True)
    along = attributes.get("axes", attributes.get("axis"))
    if len(marks) == 1 and along is not None and op.kind != "custom":
        return marks[0].any(along, keepdims=True)
    return any(mark.any() for mark in marks)


def _dropped(
    op: OpDef, attributes: Attributes, given: Sequence[HostArray], exact: HostArray, test: Any
) -> Any:
    chooses = op.jumps or exact.dtype.kind not in "fc" or op.name == "sort"
    if op.elementwise or chooses:
        return _reached(op, attributes, [test(dtypes.widen(x)) for x in given])
    if test is np.isnan:
        return np.isnan(exact)
    from_infinity = any(np.isinf(dtypes.widen(x)).any() for x in given)
    return np.isinf(exact) | np.isnan(exact) & from_infinity


def _is_wide(x: HostArray) -> HostArray:
    return np.asarray((x < LOWEST) | (x > HIGHEST) if is_long(x.dtype) else np.zeros(x.shape, bool))


def _narrowed(
    op: OpDef, attributes: Attributes, inputs: Sequence[Maybe], exact: HostArray, dtype: DType
) -> Any:
    given = [x for x in inputs if x is not None]
    pairs = [(spec, x) for spec, x in zip(op.inputs, inputs, strict=True) if x is not None]
    covered = _either(_is_wide(x).any() for spec, x in pairs if spec.indexes)
    if is_long(dtype):
        covered = covered | _is_wide(dtypes.convert(exact, dtype))
    if op.bound is MOVED:
        return covered
    if op.name in ("sum", "cumsum", "matmul", "scatter_add", "prod", "pow"):
        if not is_long(dtype):
            return covered
        # In some order of the terms, a partial result is as large as this.
        sizes = [x if spec.indexes else np.abs(x.astype(np.float64)) for spec, x in pairs]
        if op.name == "prod":
            sizes[0] = np.maximum(sizes[0], 1)
        if op.name == "pow":
            sizes[1] = np.maximum(given[1], 0).astype(np.float64)
        limit = HIGHEST if op.name in ("prod", "pow") else -LOWEST  # such a sum has one sign
        covered = covered | (op.compute(sizes, attributes)[0] > limit)
        if not op.elementwise:
            return covered
    if op.name in ("bitwise_left_shift", "bitwise_right_shift"):
        covered = covered | (given[1] >= 32)
    if op.name == "random_bits":  # its counter advances
        covered = covered | (int(given[1]) + exact.size // 4 > HIGHEST)
    return covered | _reached(op, attributes, [*map(_is_wide, given)])
