"""Rotary position embedding."""

from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import einsum
from device_sdk.ops.sampling import Draw, Sample


def _rule(x: Layout, cos: Layout, sin: Layout, *, interleaved: bool = False) -> Signature:
    dtype = rules.common_dtype((x, cos, sin), dtypes.FLOATS)
    if not (x.shape and cos.shape) or cos.shape[-1] % 2 or cos.shape[-1] > x.shape[-1]:
        raise InvalidArgumentError("x must be [..., d], and cos [..., r] with an even r up to d")
    if sin.shape[-1:] != cos.shape[-1:]:
        raise InvalidArgumentError("cos and sin must be equally wide")
    angles = [rules.view(t, dtype, (*x.shape[:-1], cos.shape[-1])) for t in (cos, sin)]
    attributes = {"interleaved": int(bool(interleaved))}
    return Signature([rules.view(x, dtype), *angles], [Layout(dtype, x.shape)], attributes)


def _sides(width: int, interleaved: int) -> tuple[Any, Any]:
    """The keys of the pairs' first elements, and of their second ones."""
    if interleaved:
        return (..., slice(0, width, 2)), (..., slice(1, width, 2))
    return (..., slice(width // 2)), (..., slice(width // 2, width))


def _rotated(x: HostArray, cos: HostArray, sin: HostArray, *, interleaved: int) -> HostArray:
    (a, b), out = _sides(cos.shape[-1], interleaved), x.copy()
    out[a], out[b] = x[a] * cos[a] - x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]
    return out


def _error(p: Precision, result: HostArray, *operands: HostArray, interleaved: int) -> Any:
    x, cos, sin = map(np.abs, operands)
    (a, b), terms = _sides(cos.shape[-1], interleaved), np.zeros(x.shape)
    terms[a], terms[b] = x[a] * cos[a] + x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]
    return p.compute * terms + underflow(p)


def _sample(draw: Draw, dtype: DType) -> Sample:
    *leading, pairs = draw.shape(1)
    pairs = draw.choice((pairs, pairs, min(pairs, 1) * 32))
    x = draw.array((*leading, 2 * pairs + draw.choice((0, 0, 0, 1, 6))), dtype, tame=True)
    cos, sin = (dtypes.convert(t, dtype) for t in draw.rng.uniform(-1, 1, (2, *leading, 2 * pairs)))
    return Sample([x, cos, sin], {"interleaved": draw.in_turn((False, False, True))})


@rules.in_float32
def _parts(o: Any, x: Any, cos: Any, sin: Any, *, interleaved: int) -> Any:
    (a, b), out = _sides(cos.shape[-1], interleaved), o.copy(x)
    if cos.shape[-1]:
        o.copy(o.subtract(o.multiply(x[a], cos[a]), o.multiply(x[b], sin[a])), out=out[a])
        o.copy(o.add(o.multiply(x[b], cos[b]), o.multiply(x[a], sin[b])), out=out[b])
    return out


OPS = (
    OpDef(
        name="rotary_embedding",
        doc="x[..., d] with its first r elements rotated in pairs, for cos[..., r] and "
        "sin[..., r] with the leading axes of x. For a pair (i, j), out[i] = x[i] cos[i] - x[j] "
        "sin[i] and out[j] = x[j] cos[j] + x[i] sin[j]. The pairs are (i, i + r / 2), or if "
        "interleaved (2 i, 2 i + 1). The elements from r on are copied.",
        inputs=named("x cos sin", in_place="x"),
        attributes={"interleaved": "int"},
        rule=_rule,
        reference=_rotated,
        sample=_sample,
        bound=conditioned(1, _error, "eps times the sum of the two products' magnitudes"),
        decomposition=_parts,
        labels=einsum("*. *. *. -> *."),
    ),
)
