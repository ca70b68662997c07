"""The gated feed-forward layer of language models, with float weights and with packed ones."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import elementwise, nbits, rules
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import einsum
from device_sdk.ops.nbits import Packed
from device_sdk.ops.products import (
    ACTIVATIONS,
    matmul_error,
    matrix_extents,
    perhaps,
    plus,
    residual_rows,
)
from device_sdk.ops.sampling import Draw, Sample

GATES: dict[str, Callable[[HostArray], Any]] = {
    "silu": elementwise.silu,
    "gelu": elementwise.gelu,
    "gelu_tanh": elementwise.gelu_tanh,
    "relu": elementwise.relu,
}


def _signature(
    x: Layout, weights: list[Any], shapes: list[Shape], residual: Any, dtype: DType, **how: Any
) -> Signature:
    """`shapes` are those of the three matrices, as [inputs, outputs]."""
    gate, up, down = shapes
    if len(gate) != 2 or len(down) != 2 or gate != up or gate[1] != down[0]:
        raise InvalidArgumentError("gate and up must map k values to h, and down h to n")
    rules.one_of(how["activation"], list(GATES), "activation")
    flat, dense = nbits.input_rows(x, dtype, gate[0])
    out, result = Layout(dtype, (flat.shape[0], down[1])), (*x.shape[:-1], down[1])
    residual, copied = residual_rows(residual, out, result, len(weights) + 1)
    return Signature([flat, *weights, residual], [out], how, result, dense + copied)


def _rule(x: Layout, *others: Any, activation: str = "silu") -> Signature:
    *weights, residual = others
    dtype = rules.common_dtype((x, *others), dtypes.FLOATS)
    weights = [rules.view(w, dtype) for w in weights]
    shapes = [w.shape for w in weights]
    return _signature(x, weights, shapes, residual, dtype, activation=activation)


def _matrices(operands: Sequence[Any]) -> list[Packed]:
    return [Packed(*operands[start : start + 3]) for start in (0, 3, 6)]


def _nbits_rule(
    x: Layout,
    *others: Any,
    activation: str = "silu",
    bits: int = 4,
    group_size: int = 32,
    input_bits: int = 0,
) -> Signature:
    how = nbits.product_attributes(bits, group_size, input_bits)
    dtype = rules.common_dtype((x, *others[1::3], others[-1]), dtypes.FLOATS)
    matrices = [nbits.checked(matrix, dtype, bits, group_size) for matrix in _matrices(others)]
    weights = [operand for matrix, _, _ in matrices for operand in matrix]
    shapes: list[Shape] = [(k, n) for _, n, k in matrices]
    return _signature(x, weights, shapes, others[-1], dtype, activation=activation, **how)


def _gated(x: HostArray, *others: Any, activation: str) -> Any:
    gate, up, down, residual = others
    return plus((GATES[activation](x @ gate) * (x @ up)) @ down, residual)


def _unpacked(operands: Sequence[Any], bits: int, group_size: int, **_: int) -> list[HostArray]:
    return [nbits.unpacked(matrix, bits, group_size).T for matrix in _matrices(operands)]


def _gated_nbits(x: HostArray, *others: Any, activation: str, **how: int) -> Any:
    return _gated(x, *_unpacked(others, **how), others[-1], activation=activation)


def _propagated(
    p: Precision, x: HostArray, weights: Sequence[HostArray], activation: str, error: Any
) -> Any:
    """`error(input, i)` is that of the product with matrix i. Each step's result may be stored."""
    smallest = 2.0**-24 if p.storage == 2.0**-10 else underflow(p)
    gate, up = x @ weights[0], x @ weights[1]
    activated = GATES[activation](gate)
    # No activation's slope is above 1.13.
    of_gate = 1.2 * (error(x, 0) + (2 * p.storage + 12 * p.compute) * np.abs(gate)) + smallest
    of_up = error(x, 1) + p.storage * np.abs(up) + smallest
    hidden = activated * up
    of_hidden = of_gate * (np.abs(up) + of_up) + np.abs(activated) * of_up
    of_hidden = np.nan_to_num(of_hidden + p.storage * np.abs(hidden), posinf=0.0) + smallest
    last = error(np.abs(hidden) + of_hidden, 2) + p.storage * np.abs(hidden @ weights[2])
    # The hidden values' errors are independent, but for those that broadcasting repeats.
    walk = 4 * np.sqrt(p.repeats * of_hidden**2 @ weights[2] ** 2)
    return np.minimum(of_hidden @ np.abs(weights[2]), walk) + last


def _error(p: Precision, result: HostArray, x: HostArray, *others: Any, activation: str) -> Any:
    return _propagated(p, x, others, activation, lambda a, i: matmul_error(p, a, a, others[i]))


def _nbits_error(
    p: Precision, result: HostArray, x: HostArray, *others: Any, activation: str, **how: int
) -> Any:
    def error(a: HostArray, i: int) -> Any:
        return nbits.product_error(p, a, _matrices(others)[i], **how)

    return _propagated(p, x, _unpacked(others, **how), activation, error)


def _extents(draw: Draw) -> Shape:
    if draw.sizes == "large":
        return (*matrix_extents(draw), draw.choice((1, 97, 150, 261)))
    return draw.extents(4, elements=600_000)


def _sample(draw: Draw, dtype: DType) -> Sample:
    m, k, h, n = _extents(draw)
    weights = [
        dtypes.convert(draw.rng.normal(0, 1 / math.sqrt(max(shape[0], 1)), shape), dtype)
        for shape in ((k, h), (k, h), (h, n))
    ]
    operands = [nbits.draw_input(draw, dtype, m, k), *weights, perhaps(draw, (m, n), dtype)]
    return Sample(operands, {"activation": draw.in_turn(list(GATES))})


def _nbits_sample(draw: Draw, dtype: DType) -> Sample:
    (m, k, h, n), how = _extents(draw), nbits.draw_product(draw, dtype)
    m = draw.choice((m, m, min(m, 1)))
    k, h = (nbits.whole_groups(draw, extent, how["group_size"]) for extent in (k, h))
    shapes = ((h, k), (h, k), (n, h))
    weights = [x for shape in shapes for x in nbits.draw_matrix(draw, dtype, *shape, how)]
    operands = [nbits.draw_input(draw, dtype, m, k), *weights, perhaps(draw, (m, n), dtype)]
    return Sample(operands, {"activation": draw.in_turn(list(GATES)), **how})


def _parts(o: Any, x: Any, gate: Any, up: Any, down: Any, residual: Any, activation: str) -> Any:
    if activation in ACTIVATIONS:
        gated = o.linear(x, gate, activation=activation)
    else:
        gated = getattr(o, activation)(o.linear(x, gate))
    return o.linear(o.multiply(gated, o.linear(x, up)), down, None, residual)


def _nbits_parts(o: Any, x: Any, *others: Any, activation: str, **how: int) -> Any:
    (gate, up, down), linear = _matrices(others), partial(o.linear_nbits, **how)
    hidden = o.multiply(getattr(o, activation)(linear(x, *gate)), linear(x, *up))
    return linear(hidden, *down, None, others[-1])


_FORMULA = "the errors of the three products and the activation"

OPS = (
    OpDef(
        name="gated_feed_forward",
        doc="(activation(x[m, k] @ gate[k, h]) * (x @ up[k, h])) @ down[h, n] + residual[m, n]. "
        "activation is silu, gelu, gelu_tanh or relu. Each step's result may be rounded to the "
        "operands' dtype. An infinity in x makes its row infinite or NaN.",
        inputs=named("x gate up down residual?"),
        attributes={"activation": "string"},
        rule=_rule,
        reference=_gated,
        sample=_sample,
        bound=conditioned(2, _error, _FORMULA),
        decomposition=_parts,
        labels=einsum("*. .h .h hn *n -> *n", added=(4,)),
        precision="half",
    ),
    OpDef(
        name="gated_feed_forward_nbits",
        doc="gated_feed_forward, with each product a linear_nbits. So gate and up stand for "
        "matrices [h, k], and down for one of [n, h].",
        inputs=named(
            "x gate gate_scales gate_zero_points? up up_scales up_zero_points? "
            "down down_scales down_zero_points? residual?"
        ),
        attributes={"activation": "string", **nbits.PRODUCT_ATTRIBUTES},
        rule=_nbits_rule,
        reference=_gated_nbits,
        sample=_nbits_sample,
        bound=conditioned(2, _nbits_error, _FORMULA),
        decomposition=_nbits_parts,
        labels=einsum("*. .. .. .. .. .. .. n. n. n. *n -> *n"),
    ),
)
