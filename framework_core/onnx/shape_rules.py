"""The operators whose shapes are polynomials of the dynamic extents, and when they are.

A rule sees a node that has just run without error at one point. It gives the shapes of the outputs
at all points, and notes the conditions for those. It may also give the elements of a host value,
as an array of objects.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from device_sdk.host import dtypes
from framework_core.core.tensor import Tensor
from framework_core.graph.template import Point, UnprovenError
from framework_core.onnx.context import Context, Operator, Value
from framework_core.onnx.polynomials import Integer, Polynomial, at, is_within, quotient

Extents: TypeAlias = tuple[Integer, ...]
Elements: TypeAlias = np.ndarray[Any, Any]  # of `Integer` objects


def need(condition: object, reason: str) -> None:
    if not condition:
        raise UnprovenError(reason)


def is_dynamic(extents: Sequence[Integer]) -> bool:
    return Polynomial in map(type, extents)


class Operand(NamedTuple):
    value: Value  # at the point
    shape: Extents
    formulas: Elements | None = None  # of a host value whose elements depend on the extents
    is_fixed: bool = True  # whether nothing dynamic has gone into it

    @property
    def elements(self) -> Elements:
        """A `CaptureError` if they are not known before the model runs."""
        return np.asarray(self.value).astype(object) if self.formulas is None else self.formulas


class Site(NamedTuple):
    """A node, at a point."""

    operator: Operator
    ctx: Context
    outputs: Sequence[Value]
    point: Point
    conditions: set[Polynomial]  # none of which may be negative

    def at_least(self, x: Integer, y: Integer) -> bool:
        """Whether x >= y at the point. That it stays so becomes a condition."""
        holds = at(x - y, self.point) >= 0
        if isinstance(margin := x - y if holds else y - x - 1, Polynomial):
            self.conditions.add(margin)
        return holds

    def equal(self, x: Integer, y: Integer) -> bool:
        return self.at_least(x, y) and self.at_least(y, x)

    def integers(self, x: Operand | None, attribute: str = "") -> list[Any]:
        return list(self.ctx.get(attribute, ()) if x is None else x.elements.flat)

    def fixed(self, x: Operand | None, attribute: str = "") -> list[int]:
        listed = self.integers(x, attribute)
        need(not is_dynamic(listed), "an axis or a step depends on the shape")
        return listed


Rule: TypeAlias = Callable[..., Any]


def _static(*operands: Operand | None) -> None:
    need(not any(x and is_dynamic(x.shape) for x in operands), "a parameter has a dynamic shape")


def _broadcast(*shapes: Extents) -> Extents:
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        extents = set(column) - {1}
        need(len(extents) < 2, "extents are equal only by chance")
        result.append(extents.pop() if extents else 1)
    return tuple(result[::-1])


def _replaced(shape: Extents, axis: int, *extents: Integer) -> Extents:
    axis %= len(shape)
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _part(x: Operand, axis: int, *bounds: Integer) -> None:
    """Bounds are multiplied by strides, which must not give terms that no size has."""
    within = x.is_fixed or all(is_within(bound, x.shape[axis]) for bound in bounds)
    need(within, "an axis is cut by the extent of another")


# Shapes.


def _elementwise(site: Site, *operands: Operand | None) -> Extents:
    return _broadcast(*(x.shape for x in operands if x))


def _with_literal(site: Site, *operands: Operand) -> Extents:
    need(any(isinstance(x.value, Tensor) for x in operands), "a host value is too large")
    return _elementwise(site, *operands)


def _alike(site: Site, x: Operand, *parameters: Operand | None) -> Extents:
    _static(*parameters)
    need(not site.ctx.get("block_size"), "it works in blocks")
    return x.shape


def _by_batch(site: Site, x: Operand, *parameters: Operand | None) -> Extents:
    _static(*parameters)
    need(not is_dynamic(x.shape[1:]), "an image has a dynamic size")
    return (x.shape[0], *site.outputs[0].shape[1:])


def _matmul(site: Site, a: Operand, b: Operand, *parameters: Operand | None) -> Extents:
    _static(*parameters)
    need(a.shape[-1] == b.shape[-2:][0], "extents are equal only by chance")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return (*_broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def _gemm(site: Site, a: Operand, b: Operand, c: Operand | None = None) -> Extents:
    a = a._replace(shape=a.shape[::-1]) if site.ctx["transA"] else a
    b = b._replace(shape=b.shape[::-1]) if site.ctx["transB"] else b
    return _broadcast(_matmul(site, a, b), c.shape if c else ())


def _reduced(site: Site, x: Operand, axes: Sequence[int]) -> Extents:
    gone = {axis % len(x.shape) for axis in axes}
    kept = (a for a in range(len(x.shape)) if a not in gone or site.ctx.get("keepdims"))
    return tuple(1 if a in gone else x.shape[a] for a in kept)


def _reduction(site: Site, x: Operand, axes: Operand | None = None) -> Extents:
    every = range(0 if site.ctx.get("noop_with_empty_axes") else len(x.shape))
    return _reduced(site, x, site.fixed(axes, "axes") or every)


def _reduce_prod(site: Site, x: Operand, axes: Operand | None = None) -> Extents:
    over = site.fixed(axes, "axes") or range(len(x.shape))
    is_fixed = not is_dynamic([x.shape[axis] for axis in over])
    need(is_fixed or x.value.dtype in dtypes.INTEGERS, "its ops depend on the number of factors")
    return _reduction(site, x, axes)


def _reshape(site: Site, x: Operand, shape: Operand) -> Extents:
    extents = site.integers(shape)
    for axis, n in enumerate(extents):
        need(type(n) is int or site.at_least(n, 1), "a computed extent is 0 or -1")
        if n == 0 and not site.ctx.get("allowzero"):
            extents[axis] = x.shape[axis]
    rest = quotient(_size(x.shape), _size(n for n in extents if n != -1) or 1)
    need(-1 in extents or rest == 1, "sizes are equal only by chance")
    return tuple(rest if n == -1 else n for n in extents)


def _size(shape: Any) -> Integer:
    size: Integer = math.prod(shape)
    return size


def _flatten(site: Site, x: Operand) -> Extents:
    return _size(x.shape[: site.ctx["axis"]]), _size(x.shape[site.ctx["axis"] :])


def _transpose(site: Site, x: Operand) -> Extents:
    return tuple(x.shape[a] for a in site.ctx.get("perm") or range(len(x.shape))[::-1])


def _squeeze(site: Site, x: Operand, axes: Operand | None = None) -> Extents:
    listed = site.fixed(axes, "axes")
    return _reduced(site, x, listed or [a for a, n in enumerate(x.shape) if site.equal(n, 1)])


def _unsqueeze(site: Site, x: Operand, axes: Operand | None = None) -> Extents:
    rank, old = site.outputs[0].ndim, iter(x.shape)
    new = {axis % rank for axis in site.fixed(axes, "axes")}
    return tuple(1 if axis in new else next(old) for axis in range(rank))


def _concat(site: Site, *operands: Operand) -> Extents:
    axis = site.ctx["axis"]
    need(len({_replaced(x.shape, axis) for x in operands}) == 1, "extents are equal only by chance")
    return _replaced(operands[0].shape, axis, sum(x.shape[axis] for x in operands))


def _split(site: Site, x: Operand, split: Operand | None = None) -> list[Extents]:
    axis, count = site.ctx["axis"], site.ctx.output_count
    sizes = site.integers(split, "split") or [quotient(x.shape[axis], count)] * count
    need(sum(sizes) == x.shape[axis], "extents are equal only by chance")
    _part(x, axis, *sizes)
    return [_replaced(x.shape, axis, n) for n in sizes]


def _slice(site: Site, x: Operand, *operands: Operand | None) -> Extents:
    given, shape = (*operands, None, None, None, None), x.shape
    starts, ends = site.integers(given[0], "starts"), site.integers(given[1], "ends")
    axes = site.fixed(given[2], "axes") or range(len(starts))
    steps = site.fixed(given[3]) or [1] * len(starts)

    def clamped(bound: Integer, n: Integer, low: int, high: Integer) -> Integer:
        bound = bound if site.at_least(bound, 0) else bound + n
        return (
            low if not site.at_least(bound, low) else bound if site.at_least(high, bound) else high
        )

    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        n, back = shape[axis], int(step < 0)
        start, end = clamped(start, n, 0, n - back), clamped(end, n, -back, n - back)
        _part(x, axis, start, end)
        span = end - start
        length = len(range(0, span, step)) if isinstance(span, int) else quotient(span, step)
        shape = _replaced(shape, axis, length)
    return shape


def _gather(site: Site, x: Operand, indices: Operand) -> Extents:
    n = x.shape[site.ctx["axis"]]
    if isinstance(indices.value, np.ndarray):  # which the trace has checked
        for index in site.integers(indices):
            site.at_least(n, index + 1 if site.at_least(index, 0) else index * -1)
            _part(x, site.ctx["axis"], index)
    return _replaced(x.shape, site.ctx["axis"], *indices.shape)


def _range(site: Site, *operands: Operand) -> Extents:
    start, limit, delta = (x.elements.item() for x in operands)
    need(type(delta) is int, "the step depends on the shape")
    return (quotient(limit - start, delta),)


def _tile(site: Site, x: Operand, repeats: Operand) -> Extents:
    return tuple(n * count for n, count in zip(x.shape, site.integers(repeats), strict=True))


_COMPARISONS: dict[str, Rule] = {
    "Equal": Site.equal,
    "Greater": lambda site, a, b: not site.at_least(b, a),
    "GreaterOrEqual": Site.at_least,
    "Less": lambda site, a, b: not site.at_least(a, b),
    "LessOrEqual": lambda site, a, b: site.at_least(b, a),
}
_ELEMENTWISE = """Abs Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Clip Cos Cosh Div Erf Exp Expm1 Floor Gelu Identity IsInf IsNaN LeakyRelu
    Log Log1p Max Mean Min Mod Neg Not Or PRelu Pow Reciprocal Relu Round Shrink Sigmoid Sign Sin
    Sinh Softplus Sqrt Sum Tan Tanh Where Xor"""
_ALIKE = """BatchNormalization CumSum DequantizeLinear LayerNormalization LogSoftmax
    MeanVarianceNormalization QuantizeLinear Softmax"""
_BY_BATCH = """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
    GlobalMaxPool InstanceNormalization LRN MaxPool QLinearConv SpaceToDepth"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Sum SumSquare"

#: The rules of operators that may not be given a host value that depends on the extents.
SHAPES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_ALIKE.split(), _alike),
    **dict.fromkeys(_BY_BATCH.split(), _by_batch),
    **{f"Reduce{name}": _reduction for name in _REDUCTIONS.split()},
    **dict.fromkeys(("ArgMax", "ArgMin"), lambda site, x: _reduced(site, x, [site.ctx["axis"]])),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    "CastLike": lambda site, x, like: x.shape,
    "Concat": _concat,
    "DynamicQuantizeLinear": lambda site, x: [x.shape, (), ()],
    "Flatten": _flatten,
    "Gemm": _gemm,
    "ReduceProd": _reduce_prod,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
#: The rules of those that may: the value becomes extents, offsets or an integer literal. Where it
#: becomes a constant instead, the traces differ and no template is fitted.
SHAPES_FROM_VALUES: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Mul", "Sub", *_COMPARISONS), _with_literal),
    "ConstantOfShape": lambda site, shape: tuple(site.integers(shape)),
    "Expand": lambda site, x, shape: _broadcast(x.shape, tuple(site.integers(shape))),
    "Gather": _gather,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Trilu": lambda site, x, k=None: x.shape,
}


# The elements of host values.


def _each(function: Rule) -> Rule:
    def rule(site: Site, *operands: Operand) -> Any:
        ufunc = np.frompyfunc(functools.partial(function, site), 2, 1)
        return functools.reduce(ufunc, (x.elements for x in operands))

    return rule


def _moved(data: slice) -> Rule:
    """For an operator that picks elements from those operands: it is run on their numbers."""

    def rule(site: Site, *operands: Operand | None) -> Any:
        pool: list[Integer] = []
        given: list[Any] = []
        for position, x in enumerate(operands):
            if x and position in range(len(operands))[data]:
                given.append(len(pool) + np.arange(x.value.size).reshape(x.value.shape))
                pool += site.integers(x)
            else:
                site.fixed(x)
                given.append(x and x.value)
        return np.array(pool, object)[site.operator(site.ctx, given)[0]]

    return rule


def _cast(site: Site, x: Operand) -> Elements:
    need(site.ctx["to"] in dtypes.INTEGERS, "an extent becomes a float or a bool")
    return x.elements


def _divided(site: Site, x: Integer, divisor: Integer) -> Integer:
    need(not site.equal(divisor, 0), "it divides by 0")
    return quotient(x, divisor)


def _product(site: Site, x: Operand, axes: Operand | None = None) -> Any:
    site.fixed(axes)
    need(site.outputs[0].size == 1, "it gives several products")
    return np.full(site.outputs[0].shape, _size(x.elements.flat), object)


_MOVES = "Expand Flatten Gather Identity Reshape Slice Squeeze Tile Transpose Unsqueeze"

#: The rules of operators whose result is on the host.
ELEMENTS: dict[str, Rule] = {
    **dict.fromkeys(_MOVES.split(), _moved(slice(1))),
    **{name: _each(compare) for name, compare in _COMPARISONS.items()},
    "Add": _each(lambda site, a, b: a + b),
    "Cast": _cast,
    "Concat": _moved(slice(None)),
    "Div": _each(_divided),
    "Max": _each(lambda site, a, b: a if site.at_least(a, b) else b),
    "Min": _each(lambda site, a, b: b if site.at_least(a, b) else a),
    "Mul": _each(lambda site, a, b: a * b),
    "Neg": lambda site, x: x.elements * -1,
    "ReduceProd": _product,
    "Shape": lambda site, x: x.shape[site.ctx.get("start") : site.ctx.get("end")],
    "Size": lambda site, x: _size(x.shape),
    "Sub": _each(lambda site, a, b: a - b),
    "Where": _moved(slice(1, None)),
}
