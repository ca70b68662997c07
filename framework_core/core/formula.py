"""What a gradient rule is made of, and how several ops become one step that has such a rule.

A rule has one formula for each operand of its op. A formula's parameter names say what it needs,
and only that is saved for it: `g` (the result's gradient), `out` (the result), an operand or a
keyword by its name in the catalogue, `layouts` (of the operands), `wanted` (the positions of the
operands that get a gradient), or another formula of the rule that was given by keyword, which is
then computed once.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from device_sdk.host import Array, Layout, Shape, dtypes, views
from device_sdk.host.interception import EVERY_OP, RECORDING, intercepting, interception_flags
from device_sdk.host.symbolic import same
from framework_core.core import hooks
from framework_core.core.tensor import Tensor, ops

Formula = Callable[..., Any]

_HALVES = frozenset(dtypes.HALVES)


@functools.cache
def _parameters(formula: Formula) -> tuple[str, ...]:
    return tuple(inspect.signature(formula).parameters)


class Rule:
    """The partial derivatives of one op. None stands for an operand that has none.

    A formula may leave its result broadcast, or in another float type. With `wide`, it gets
    half types as float32.
    """

    def __init__(self, *partials: Formula | None, wide: bool = False, **shared: Formula) -> None:
        self.partials, self.wide, self.shared = partials, wide, shared
        self._needs: dict[tuple[int, ...], frozenset[str]] = {}

    def _reads(self, formula: Formula | None) -> set[str]:
        names = set(_parameters(formula)) if formula else set()
        return names.union(*(self._reads(self.shared[name]) for name in names & self.shared.keys()))

    def needs(self, wanted: tuple[int, ...]) -> frozenset[str]:
        """The names that the formulas of the operands at these positions read."""
        if wanted not in self._needs:
            self._needs[wanted] = frozenset().union(
                *(self._reads(self.partials[i]) for i in wanted)
            )
        return self._needs[wanted]

    def _evaluate(self, formula: Formula, values: dict[str, Any]) -> Any:
        names = _parameters(formula)
        for name in names:
            if name not in values:
                values[name] = self._evaluate(self.shared[name], values)
        return formula(*[values[name] for name in names])

    def apply(self, values: dict[str, Any], wanted: Collection[int]) -> list[Tensor]:
        """The gradients at these positions, each with its operand's shape and dtype."""
        if self.wide:
            values = {name: widened(value) for name, value in values.items()}
        results, values["wanted"] = [], wanted
        for position in wanted:
            formula, layout = self.partials[position], values["layouts"][position]
            assert formula is not None
            x = self._evaluate(formula, values)
            if x.dtype != layout.dtype:
                x = x if x.shape == layout.shape else sum_to(widened(x), layout.shape)
                x = ops.cast(x, dtype=layout.dtype)
            results.append(sum_to(x, layout.shape))
        return results


def unrecorded() -> AbstractContextManager[Any]:
    """For ops that neither autograd nor autocast may see."""
    return intercepting(RECORDING | EVERY_OP, 0)


def as_one_step(
    name: str, rule: Rule, result: Tensor, operands: Mapping[str, Tensor | None], **values: Any
) -> Tensor:
    """Gives `result`, a new tensor that unrecorded ops made, a gradient rule of its own.

    The rule's formulas can read `operands` and `values`.
    """
    is_tracked = any(x is not None and x.requires_grad for x in operands.values())
    if is_tracked and interception_flags() & RECORDING:
        result._tracker = hooks.record_step(name, rule, result, operands, values)
    return result


def widened(x: Any) -> Any:
    """A tensor of a half type as float32, and anything else as it is."""
    return ops.cast(x, dtype=dtypes.float32) if isinstance(x, Array) and x.dtype in _HALVES else x


def zeros(shape: Shape, like: Tensor) -> Tensor:
    if like._is_sharded:  # whose blanks are zeros, and take their placement from the first write
        return like._blank(Layout(like.dtype, shape))
    result: Tensor = ops.copy(0.0, shape=shape, dtype=like.dtype, device=like.device)
    return result


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` for a shape that is known to fit, without the cost of checking it."""
    if not x._layout.contiguous:
        if layout := views.reshape(x._layout, shape):
            return x._view(layout)
        x = ops.copy(x)
    return x._view(Layout(x.dtype, shape))


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undoes the broadcasting of `shape` in a gradient."""
    if not x._layout.is_symbolic and x.shape == shape:
        return x
    added = x.ndim - len(shape)
    inner = [axis for axis, n in enumerate(shape, added) if not same(n, x.shape[axis]) and n == 1]
    if not (added or inner):
        return x
    total: Tensor = ops.sum(x, axes=(*range(added), *inner), keepdims=bool(inner))
    return reshaped(total, shape) if added and inner else total
