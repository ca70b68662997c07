"""The matrix product, and the layers that are built around it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import elementwise, rules
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.labels import Labels, einsum
from device_sdk.ops.sampling import Draw, Sample

ACTIVATIONS: dict[str, Callable[[HostArray], Any]] = {
    "none": lambda x: x,
    "relu": elementwise.relu,
    "gelu": elementwise.gelu,
    "gelu_tanh": elementwise.gelu_tanh,
}


def activation_attribute(activation: Any) -> dict[str, str]:
    return {"activation": rules.one_of(activation, list(ACTIVATIONS), "activation")}


def check_inner(left: int, right: int) -> None:
    if left != right:
        raise InvalidArgumentError(f"the inner extents {left} and {right} differ")


def matmul_rule(a: Layout, b: Layout) -> Signature:
    dtype = rules.common_dtype((a, b), dtypes.NUMBERS)
    if not a.shape or not b.shape:
        raise InvalidArgumentError("a 0-d tensor is not a matrix")
    left, right = rules.view(a, dtype), rules.view(b, dtype)
    if len(a.shape) == 1:
        left = views.index(left, None)[0]
    if len(b.shape) == 1:
        right = views.index(right, (..., None))[0]
    (m, k), n = left.shape[-2:], right.shape[-1]
    check_inner(k, right.shape[-2])
    batch = views.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = batch + (m,) * (len(a.shape) > 1) + (n,) * (len(b.shape) > 1)
    rows = math.prod(left.shape[:-1])
    if len(right.shape) == 2 and (tall := views.reshape(left, (rows, k))):
        return Signature([tall, right], [Layout(dtype, (rows, n))], result_shape=result)
    inputs = [views.broadcast_to(x, batch + x.shape[-2:]) for x in (left, right)]
    return Signature(inputs, [Layout(dtype, (*batch, m, n))], result_shape=result)


def matrix_extents(draw: Draw) -> Shape:
    if draw.sizes == "large":  # past every cache block, in all three directions at once
        return tuple(draw.choice((1, 97, 150, 261, 395, 530)) for _ in range(3))
    return draw.extents(3, elements=300_000)


def _matmul_sample(draw: Draw, dtype: DType) -> Sample:
    batch, (m, k, n) = draw.batch(), matrix_extents(draw)
    if dtype in dtypes.INTEGERS and m * k * n > 2_000_000:  # NumPy has no BLAS for integers
        k = k // 16 + 1
    return Sample([draw.array(batch + shape, dtype, tame=True) for shape in ((m, k), (k, n))])


def matmul_error(p: Precision, result: HostArray, a: HostArray, b: HostArray) -> Any:
    return (p.summing(a.shape[-1] + 1) + 2 * p.product) * (np.abs(a) @ np.abs(b))


def matmul_labels(ranks: Sequence[int], rank: int) -> Labels:
    rows, columns = ["m"] * (ranks[0] > 1), ["n"] * (ranks[1] > 1)
    batch = range(rank - len(rows + columns))
    return Labels([[*batch, *rows, "k"], [*batch, "k", *columns]], [*batch, *rows, *columns])


def _rows_of(x: Layout, weight: Layout, dtype: DType) -> tuple[Layout, tuple[int, ...]]:
    """x[..., k] as a matrix that `weight` multiplies."""
    if not x.shape or len(weight.shape) != 2:
        raise InvalidArgumentError("x must be [..., k] and weight [k, n]")
    check_inner(x.shape[-1], weight.shape[0])
    return rules.flattened(rules.view(x, dtype), (math.prod(x.shape[:-1]), x.shape[-1]), 0)


def layers_rule(x: Layout, *others: Any, activation: str = "none") -> Signature:
    """x through each weight and bias in turn, plus a residual. Their leading axes become one."""
    *parameters, residual = others
    dtype = rules.common_dtype((x, *others), dtypes.FLOATS)
    flat, dense = _rows_of(x, parameters[0], dtype)
    inputs: list[Layout | None] = [flat]
    out = flat
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        out = Layout(dtype, (_rows_of(out, weight, dtype)[0].shape[0], weight.shape[1]))
        inputs += [rules.view(weight, dtype), rules.optional_view(bias, dtype, out.shape[1:])]
    result = (*x.shape[:-1], out.shape[1])
    residual, copied = residual_rows(residual, out, result, len(inputs))
    attributes = activation_attribute(activation)
    return Signature([*inputs, residual], [out], attributes, result, dense + copied)


def residual_rows(
    residual: Layout | None, out: Layout, result: Shape, position: int
) -> tuple[Layout | None, tuple[int, ...]]:
    """A residual as a matrix like `out`, and its position if that takes a dense copy first."""
    if residual is None:
        return None, ()
    flat, copied = rules.flattened(rules.view(residual, out.dtype, result), out.shape, position)
    if copied and residual.size != math.prod(result):
        flat = _repeated_columns(residual.shape, result, out.dtype)
    return flat, copied


def _repeated_columns(given: Shape, result: Shape, dtype: DType) -> Layout:
    """The matrix view of a dense copy of a residual that is smaller than the result."""
    spread = views.broadcast_to(Layout(dtype, given), result)
    if flat := views.reshape(spread, (math.prod(result[:-1]), result[-1])):
        return flat
    raise InvalidArgumentError(
        f"the residual repeats along only some leading axes; broadcast it to {result} first"
    )


def plus(x: Any, addend: HostArray | None) -> Any:
    return x if addend is None else x + addend


def _linear(x: HostArray, weight: HostArray, bias: Maybe, residual: Maybe, activation: str) -> Any:
    return plus(ACTIVATIONS[activation](plus(x @ weight, bias)), residual)


def perhaps(draw: Draw, shape: Shape, dtype: DType) -> HostArray | None:
    return draw.choice((None, *[draw.array(shape, dtype, tame=True)] * 2))


def _linear_sample(draw: Draw, dtype: DType) -> Sample:
    m, k, n = matrix_extents(draw)
    x, weight = (draw.array(shape, dtype, tame=True) for shape in ((m, k), (k, n)))
    bias = perhaps(draw, (n,), dtype)
    residual = draw.array((m, n), dtype, tame=True) if draw.flag() else None
    return Sample([x, weight, bias, residual], {"activation": draw.in_turn(list(ACTIVATIONS))})


def _linear_error(p: Precision, result: HostArray, *operands: Any, activation: str) -> Any:
    x, weight, bias, residual = operands
    # Each step's result may be stored before the next step, and GELU's slope is 1.13.
    stored = np.abs(x @ weight) + (0 if bias is None else np.abs(bias))
    rounding = p.storage * (1 if residual is None else 2) + 12 * p.compute
    return 1.2 * (matmul_error(p, result, x, weight) + rounding * stored)


def _linear_parts(o: Any, x: Any, weight: Any, bias: Any, residual: Any, *, activation: str) -> Any:
    if residual is not None:  # a kernel that declines the residual still does the rest
        return o.add(o.linear(x, weight, bias, activation=activation), residual)
    y = o.matmul(x, weight)
    y = y if bias is None else o.add(y, bias)
    return y if activation == "none" else getattr(o, activation)(y)


def _feed_forward(*operands: Any, activation: str) -> Any:
    x, weight1, bias1, weight2, bias2, residual = operands
    return _linear(_linear(x, weight1, bias1, None, activation), weight2, bias2, residual, "none")


def _feed_forward_sample(draw: Draw, dtype: DType) -> Sample:
    if draw.sizes == "large":
        (m, k, h), n = matrix_extents(draw), draw.choice((1, 97, 150, 261))
    else:
        m, k, h, n = draw.extents(4, elements=600_000)
    x, weight1 = (draw.array(shape, dtype, tame=True) for shape in ((m, k), (k, h)))
    # Scaled, so that neither product leaves the range of a half type. weight2 is finite: whether a
    # hidden value rounds to zero would decide between infinity and NaN.
    weight1 = dtypes.convert(dtypes.widen(weight1) / math.sqrt(max(k, 1)), dtype)
    weight2 = dtypes.convert(draw.rng.normal(0, max(h, 1) ** -0.5, (h, n)), dtype)
    bias1, bias2, residual = (perhaps(draw, shape, dtype) for shape in ((h,), (n,), (m, n)))
    keywords = {"activation": draw.in_turn(list(ACTIVATIONS))}
    return Sample([x, weight1, bias1, weight2, bias2, residual], keywords)


def _feed_forward_error(p: Precision, result: HostArray, *operands: Any, activation: str) -> Any:
    x, weight1, bias1, weight2, bias2, residual = operands
    hidden = _linear(x, weight1, bias1, None, activation)
    first = _linear_error(p, hidden, x, weight1, bias1, None, activation=activation)
    # The hidden values may be stored in the operands' dtype, where float16's are soon subnormal.
    smallest = 2.0**-24 if p.storage == 2.0**-10 else underflow(p)
    first = np.nan_to_num(first + p.storage * np.abs(hidden), nan=0.0, posinf=0.0) + smallest
    second = _linear_error(p, result, hidden, weight2, bias2, residual, activation="none")
    return first @ np.abs(weight2) + second


def _feed_forward_parts(o: Any, *operands: Any, activation: str) -> Any:
    return o.linear(o.linear(*operands[:3], activation=activation), *operands[3:])


def _activated(activation: str = "none") -> str:
    """An activation needs the whole sum."""
    return "" if activation == "none" else "k"


_layers = partial(OpDef, attributes={"activation": "string"}, rule=layers_rule, precision="half")

OPS = (
    OpDef(
        name="matmul",
        doc="a[..., m, k] times b[..., k, n]. All three tensors have the same leading axes, if "
        "any. 0 where k is 0. Integers wrap; half types accumulate in float32.",
        kind="primitive",
        inputs=named("a b"),
        dtypes=dtypes.NUMBERS,
        rule=matmul_rule,
        reference=np.matmul,
        sample=_matmul_sample,
        bound=conditioned(1, matmul_error, "(S(k) + 2 P) |a| @ |b|"),
        labels=matmul_labels,
        precision="half",
    ),
    _layers(
        name="linear",
        doc="activation(x[m, k] @ weight[k, n] + bias[n]) + residual[m, n]. activation is none, "
        "relu, gelu or gelu_tanh. A weight stored as [n, k] arrives transposed by its strides.",
        inputs=named("x weight bias? residual?"),
        reference=_linear,
        sample=_linear_sample,
        bound=conditioned(2, _linear_error, "the errors of matmul, add and the activation"),
        decomposition=_linear_parts,
        labels=einsum("*k kn n *n -> *n", added=(2, 3), whole=_activated),
    ),
    _layers(
        name="feed_forward",
        doc="activation(x[m, k] @ weight1[k, h] + bias1[h]) @ weight2[h, n] + bias2[n] + "
        "residual[m, n], with the activations of linear. The hidden values may be rounded to "
        "the operands' dtype.",
        inputs=named("x weight1 bias1? weight2 bias2? residual?"),
        reference=_feed_forward,
        sample=_feed_forward_sample,
        bound=conditioned(2, _feed_forward_error, "the errors of both linear steps"),
        decomposition=_feed_forward_parts,
        labels=einsum("*. .h h hn n *n -> *n", added=(4, 5)),
    ),
)
