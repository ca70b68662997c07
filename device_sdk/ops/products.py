"""Matrix products, and the composites that are built around them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import elementwise, normalisation, rules
from device_sdk.ops.bounds import Bound, Precision, underflow
from device_sdk.ops.definition import Input, OpDef, Signature
from device_sdk.ops.sampling import Draw, Sample

_ACTIVATIONS: dict[str, Callable[[HostArray], Any]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": elementwise.gelu,
    "gelu_tanh": elementwise.gelu_tanh,
}


def _check_inner(left: int, right: int) -> None:
    if left != right:
        raise InvalidArgumentError(f"the inner extents {left} and {right} differ")


def _matmul_rule(a: Layout, b: Layout) -> Signature:
    dtype = rules.common_dtype((a, b), dtypes.NUMBERS)
    if not a.shape or not b.shape:
        raise InvalidArgumentError("a 0-d tensor is not a matrix")
    left, right = rules.view(a, dtype), rules.view(b, dtype)
    if len(a.shape) == 1:
        left = views.index(left, None)[0]
    if len(b.shape) == 1:
        right = views.index(right, (..., None))[0]
    (m, k), n = left.shape[-2:], right.shape[-1]
    _check_inner(k, right.shape[-2])
    batch = views.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = batch + (m,) * (len(a.shape) > 1) + (n,) * (len(b.shape) > 1)
    rows = math.prod(left.shape[:-1])
    if len(right.shape) == 2 and (tall := views.reshape(left, (rows, k))):
        return Signature([tall, right], [Layout(dtype, (rows, n))], result_shape=result)
    inputs = [views.broadcast_to(x, batch + x.shape[-2:]) for x in (left, right)]
    return Signature(inputs, [Layout(dtype, (*batch, m, n))], result_shape=result)


def _matrix_extents(draw: Draw) -> Shape:
    if draw.sizes == "large":  # past every cache block, in all three directions at once
        return tuple(draw.choice((1, 97, 150, 261, 395, 530)) for _ in range(3))
    return draw.extents(3, elements=300_000)


def _matmul_sample(draw: Draw, dtype: DType) -> Sample:
    batch, (m, k, n) = draw.batch(), _matrix_extents(draw)
    if dtype in dtypes.INTEGERS and m * k * n > 2_000_000:  # NumPy has no BLAS for integers
        k = k // 16 + 1
    return Sample([draw.array(batch + shape, dtype, tame=True) for shape in ((m, k), (k, n))])


def _matmul_error(p: Precision, result: HostArray, a: HostArray, b: HostArray) -> Any:
    return (p.summing(a.shape[-1] + 1) + 2 * p.product) * (np.abs(a) @ np.abs(b))


def _linear_rule(
    x: Layout, weight: Layout, bias: Layout | None, *, activation: str = "none"
) -> Signature:
    dtype = rules.common_dtype((x, weight, bias), dtypes.FLOATS)
    if not x.shape or len(weight.shape) != 2:
        raise InvalidArgumentError("x must be [..., k] and weight [k, n]")
    (k, n), rows = weight.shape, math.prod(x.shape[:-1])
    _check_inner(x.shape[-1], k)
    flat, dense = rules.flattened(rules.view(x, dtype), (rows, k), 0)
    inputs = [flat, rules.view(weight, dtype), rules.optional_view(bias, dtype, (n,))]
    attributes = {"activation": rules.one_of(activation, list(_ACTIVATIONS), "activation")}
    return Signature(inputs, [Layout(dtype, (rows, n))], attributes, (*x.shape[:-1], n), dense)


def _linear(x: HostArray, weight: HostArray, bias: HostArray | None, *, activation: str) -> Any:
    return _ACTIVATIONS[activation](x @ weight if bias is None else x @ weight + bias)


def _linear_sample(draw: Draw, dtype: DType) -> Sample:
    m, k, n = _matrix_extents(draw)
    x, weight, bias = (draw.array(shape, dtype, tame=True) for shape in ((m, k), (k, n), (n,)))
    keywords = {"activation": draw.in_turn(list(_ACTIVATIONS))}
    return Sample([x, weight, draw.choice((None, bias, bias))], keywords)


def _linear_error(
    p: Precision, result: HostArray, x: HostArray, weight: HostArray, bias: HostArray | None,
    activation: str,
) -> Any:  # fmt: skip
    # The product and the sum may each be stored before the next step, and GELU's slope is 1.13.
    stored = np.abs(x @ weight) + (0 if bias is None else np.abs(bias))
    return 1.2 * (_matmul_error(p, result, x, weight) + (p.storage + 12 * p.compute) * stored)


def _linear_parts(o: Any, x: Any, weight: Any, bias: Any, *, activation: str) -> Any:
    y = o.matmul(x, weight)
    y = y if bias is None else o.add(y, bias)
    return y if activation == "none" else getattr(o, activation)(y)


def _attention_rule(
    query: Layout, key: Layout, value: Layout, mask: Layout | None, *,
    scale: float | None = None, causal: bool = False,
) -> Signature:  # fmt: skip
    if mask is not None and mask.dtype not in dtypes.FLOATS:
        raise InvalidArgumentError("the mask is added to the scores, so it must be a float tensor")
    dtype = rules.common_dtype((query, key, value), dtypes.FLOATS)
    operands = (query, key, value)
    if min(len(x.shape) for x in operands) < 2:
        raise InvalidArgumentError("query, key and value must be [..., length, depth]")
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    _check_inner(depth, key.shape[-1])
    _check_inner(keys, value.shape[-2])
    batch = views.broadcast_shapes(*(x.shape[:-2] for x in operands))
    inputs = [rules.view(x, dtype, batch + x.shape[-2:]) for x in operands]
    scores = rules.optional_view(mask, dtype, (*batch, queries, keys))
    scale = max(depth, 1) ** -0.5 if scale is None else float(scale)
    out = Layout(dtype, (*batch, queries, value.shape[-1]))
    return Signature([*inputs, scores], [out], {"scale": scale, "causal": int(bool(causal))})


def _weights(
    query: HostArray, key: HostArray, mask: HostArray | None, scale: float, causal: int
) -> Any:
    scores = query @ key.swapaxes(-1, -2) * scale + (0 if mask is None else mask)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    return normalisation.softmax(scores, axis=-1)


def _attention(
    query: HostArray, key: HostArray, value: HostArray, mask: HostArray | None, *,
    scale: float, causal: int,
) -> Any:  # fmt: skip
    return _weights(query, key, mask, scale, causal) @ value


def _attention_sample(draw: Draw, dtype: DType) -> Sample:
    batch = draw.batch()
    queries, keys, depth, width = (min(n, 300) for n in draw.extents(4, elements=200_000))
    shapes = ((queries, depth), (keys, depth), (keys, width), (queries, keys))
    spread = 6 if draw.values == "stress" else 1
    query, key, value, mask = (draw.rng.normal(0, spread, batch + shape) for shape in shapes)
    if draw.values in ("special", "wide"):
        hidden = draw.rng.random(mask.shape) < 0.5
        hidden[..., :1] = False
        mask[hidden] = -np.inf if draw.values == "special" else float(dtypes.finfo(dtype).min)
    operands = [dtypes.convert(x, dtype) for x in (query, key, value, mask)]
    keywords = {"scale": draw.choice((None, 0.3)), "causal": draw.flag()}
    return Sample(operands[: draw.choice((3, 4, 4))], keywords)


def _attention_error(
    p: Precision, result: HostArray, query: HostArray, key: HostArray, value: HostArray,
    mask: HostArray | None, scale: float, causal: int,
) -> Any:  # fmt: skip
    weights = _weights(query, key, mask, scale, causal)
    magnitude = np.abs(query) @ np.abs(key.swapaxes(-1, -2)) * abs(scale)
    shift = (p.summing(query.shape[-1] + 1) + 4 * p.compute + 2 * p.product) * magnitude
    shift = np.where(weights > 0, shift + (0 if mask is None else 2 * p.compute * np.abs(mask)), 0)
    # An error in a score is a relative error in its weight, and through the sum in all others.
    # The weights may be stored in the operands' dtype on their way to the second product.
    relative = shift + (shift * weights).sum(-1, keepdims=True) + p.storage + 2 * p.product
    relative = relative + 2 * p.summing_at_worst(key.shape[-2] + 4) + 8 * p.compute
    return (weights * relative + underflow(p)) @ np.abs(value)


@rules.in_float32
def _attention_parts(
    o: Any, query: Any, key: Any, value: Any, mask: Any, *, scale: float, causal: int
) -> Any:
    rank = len(key.shape)
    scores = o.matmul(query, key.permute((*range(rank - 2), rank - 1, rank - 2)))
    scores = o.multiply(scores, scale)
    if mask is not None:
        scores = o.add(scores, mask)
    if causal:
        rows, columns = (o.iota(length=n, dtype=dtypes.int32) for n in scores.shape[-2:])
        scores = o.where(o.less_equal(columns, rows[:, None]), scores, -math.inf)
    return o.matmul(o.softmax(scores), value)


# fmt: off
OPS = (
    OpDef("matmul", "primitive",
          "a[..., m, k] times b[..., k, n]. All three tensors have the same leading axes, if any. "
          "0 where k is 0. Integers wrap; half types accumulate in float32.",
          (Input("a"), Input("b")), dtypes.NUMBERS, _matmul_rule, np.matmul, _matmul_sample,
          Bound(1, _matmul_error, "(S(k) + 2 P) |a| @ |b|", signed_zeros=False)),
    OpDef("linear", "composite",
          "activation(x[m, k] @ weight[k, n] + bias[n]). activation is none, relu, gelu or "
          "gelu_tanh. A weight stored as [n, k] arrives transposed by its strides.",
          (Input("x"), Input("weight"), Input("bias", optional=True)), dtypes.FLOATS,
          _linear_rule, _linear, _linear_sample,
          Bound(2, _linear_error, "the errors of matmul, add and the activation", False),
          _linear_parts, {"activation": "string"}),
    OpDef("attention", "composite",
          "softmax(query[..., q, d] @ key[..., k, d]^T * scale + mask[..., q, k]) @ "
          "value[..., k, e]. All tensors have the same leading axes. If causal, query i sees the "
          "keys up to i. 0 where k is 0; NaN for a query that sees only minus infinity.",
          (Input("query"), Input("key"), Input("value"), Input("mask", optional=True)),
          dtypes.FLOATS, _attention_rule, _attention, _attention_sample,
          Bound(2, _attention_error, "the errors of both products and the softmax", False),
          _attention_parts, {"scale": "float", "causal": "int"}),
)
# fmt: on
